"""Finds the model's name for each module of an adapter."""

import re
from collections.abc import Callable, Collection

from torch import nn
from vllm.model_executor.models.utils import PPMissingLayer

from vllm_gaudi.plugin.compat import vllm_version

_AFTER_NUMBER = re.compile(r"(\.\d+)\..*")
HEAD = "lm_head"
_WRAPPERS = re.compile(r"^((model|language_model|text_model)\.)*")


def renaming(model: nn.Module, targets: Collection[str]) -> Callable[[str], str]:
    """The modules around a stack depend on the class that an adapter was trained in: with a tower or head, or not."""
    by_vllm = _vllms_renaming(model)
    by_inner_name = {_inner(target): target for target in targets}
    # transformers 5 has one name for the MoE blocks of all models, and vLLM keeps the checkpoint's.
    by_inner_name |= {name.replace(".block_sparse_moe.", ".mlp."): target for name, target in by_inner_name.items()}

    def rename(module: str) -> str:
        renamed = by_vllm(module)
        return renamed if renamed in targets else by_inner_name.get(_inner(renamed), renamed)

    return rename


def on_other_stages(model: nn.Module, has_head: bool) -> Callable[[str], bool]:
    by_vllm = _vllms_renaming(model)
    modules = model.named_modules(remove_duplicate=False)
    missing = [_inner(name) for name, module in modules if isinstance(module, PPMissingLayer)]
    prefixes = tuple(f"{name}." for name in (missing if has_head else [*missing, HEAD]))
    return lambda module: f"{_inner(by_vllm(module))}.".startswith(prefixes)


def layer_naming(model: nn.Module) -> Callable[[str], str]:
    """The names of its decoder layers end with their number."""
    by_vllm = _vllms_renaming(model)
    return lambda module: _AFTER_NUMBER.sub(r"\1", _inner(by_vllm(module)))


def _inner(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _vllms_renaming(model: nn.Module) -> Callable[[str], str]:
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    if mapper is None:
        return str
    mapper = vllm_version.renaming_only(mapper)
    return lambda module: next(iter(mapper.apply_list([f"{module}.weight"])), module).removesuffix(".weight")
