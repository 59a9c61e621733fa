"""Defines what Dynamo knows about a graph while it hands that graph to a backend."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

from torch._dynamo import config
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._guards import Guard, Source
from torch.fx import GraphModule


@dataclass(frozen=True, eq=False)
class Trace:
    code: CodeType
    globals: dict[str, object]
    sources: tuple[Source, ...]  # the path to each Python value that Dynamo guards, such as L['self'].weight
    breaks: bool  # part of the function runs in Python, after this graph
    stores: bool  # the function changes a Python object that outlives the call


def current_trace(module: GraphModule) -> Trace:
    translator = InstructionTranslator.current_tx()
    output = translator.output
    lasting = (AttributeMutationExisting, ValueMutationExisting)
    return Trace(
        code=translator.f_code,
        globals=translator.f_globals,
        sources=tuple({source for guard in output.guards for source in _sources_of(guard)}),
        breaks=module.compile_subgraph_reason.graph_break,  # type: ignore[union-attr, arg-type]
        stores=any(isinstance(each.mutation_type, lasting) for each in output.side_effects._get_modified_vars()),
    )


def _sources_of(guard: Guard) -> Iterator[Source]:
    kind = guard.create_fn_name()
    if kind == "EMPTY_NN_MODULE_HOOKS_DICT" and config.skip_nnmodule_hook_guards:  # Dynamo drops these later
        return
    yield guard.originating_source
    attribute = getattr(guard.create_fn, "keywords", {}).get("attr")
    if kind == "HASATTR" and attribute:  # newer torch names the attribute here, and not in the source
        yield AttrSource(guard.originating_source, attribute)
