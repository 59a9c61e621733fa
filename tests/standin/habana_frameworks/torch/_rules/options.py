"""The backend's options. Each takes its default from a variable, and a name that the bridge lacks is an error."""

import os
from dataclasses import dataclass

from ..._software import has_new_rules
from .tables import OPTIONS

_ON = ("1", "on", "t", "true", "y", "yes")
_OFF = ("0", "f", "false", "n", "no", "off")


def switch(variable, default):
    value = os.environ.get(variable)
    if value is None:
        return default
    if value.lower() not in _ON + _OFF:
        raise AssertionError(f"{variable} must be on or off, not {value!r}")
    return value.lower() in _ON


@dataclass(frozen=True)
class Options:
    """Those that change what the stand-in does."""

    new_rules: bool
    force_static_compile: bool
    use_eager_fallback: bool
    use_inplace_index_copy: bool
    reinplace_add: bool
    use_generic_reinplacer: bool
    enable_synapse_input_reuse: bool


def read_options(given):
    new_rules = has_new_rules()
    known = OPTIONS["always"] + OPTIONS["new" if new_rules else "old"]
    for name in given:
        if name not in known:
            raise AttributeError(f"this version of the bridge has no backend option {name}")

    def chosen(name, default=True):
        return name in known and bool(given.get(name, switch(f"PT_HPU_{name.upper()}", default)))

    return Options(
        new_rules=new_rules,
        force_static_compile=chosen("force_static_compile", default=False),
        use_eager_fallback=chosen("use_eager_fallback"),
        use_inplace_index_copy=chosen("use_inplace_index_copy"),
        reinplace_add=chosen("reinplace_add"),
        use_generic_reinplacer=chosen("use_generic_reinplacer"),
        enable_synapse_input_reuse=chosen("enable_synapse_input_reuse"),
    )
