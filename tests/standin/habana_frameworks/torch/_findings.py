"""What has run that a card would do badly, in graphs and outside them."""

import functools
from collections import Counter

import torch

from ._rules.dtypes import Support, deciding_dtype, support
from ._rules.trace import plain_name

_descriptions = {}  # an ordered set
_fallbacks = Counter()
_unknown = set()
_eager_calls = Counter()  # those of the device's census that have been read
_steps_run_ahead = 0  # the device's count when it was last read


def note(description):
    _descriptions[description] = None


def note_fallback(name, description, calls=1):
    _fallbacks[name] += calls
    note(description)


def note_unknown(descriptions):
    _unknown.update(descriptions)


@functools.lru_cache(maxsize=1024)
def _parse(row):
    op, argument_dtype, result_dtype, calls, line = row.split("\t")
    return (op, argument_dtype, result_dtype), int(calls), line


def _read_eager_ops():
    for row in torch.ops.standin.census():
        key, calls, line = _parse(row)
        new_calls = calls - _eager_calls[key]
        _eager_calls[key] = calls
        op, argument_dtype, result_dtype = key
        if not new_calls or not op.startswith("aten::"):
            continue
        name = plain_name(op.removeprefix("aten::"))
        dtype = deciding_dtype(name, argument_dtype, result_dtype)
        verdict = support(name, dtype)
        if verdict is Support.CPU:
            note_fallback(name, f"CPU fallback: {op} on {dtype}, outside a graph, first at {line}", new_calls)
        elif verdict is Support.UNKNOWN:
            _unknown.add(f"{op} on {dtype}")


def _read_steps():
    """Of several ranks, vLLM awaits the steps of only one, and holds the others back by that."""
    global _steps_run_ahead
    count = torch.ops.standin.counters()[-1]
    is_alone = not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1
    if count > _steps_run_ahead and is_alone:
        note("running ahead: a step began while the host had waited for neither of the two before it")
    _steps_run_ahead = count


def fallbacks():
    """How often each op has run on the CPU."""
    _read_eager_ops()
    return _fallbacks.copy()


def findings():
    """One line for each distinct breach of a rule that a card would not refuse."""
    _read_eager_ops()
    _read_steps()
    return list(_descriptions)


def unknown_ops():
    """The ops, with their dtypes, that have run and that no source lists. They are taken to run on the card."""
    _read_eager_ops()
    return sorted(_unknown)


def clear_findings():
    """Empties `findings` and `unknown_ops`. The counts go on."""
    _read_eager_ops()
    _read_steps()
    torch.ops.standin.forget_steps()
    _descriptions.clear()
    _unknown.clear()
