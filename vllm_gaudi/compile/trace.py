"""What Dynamo knows about a graph while it hands that graph to a backend."""

from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch.fx import GraphModule


@dataclass(frozen=True, eq=False)
class Trace:
    code: CodeType
    globals: dict[str, Any]
    sources: tuple[Any, ...]  # the path to each Python value that Dynamo guards, such as L['self'].weight
    breaks: bool  # part of the function runs in Python, after this graph
    stores: bool  # the function changes a Python object that outlives the call


def current_trace(module: GraphModule) -> Trace:
    translator = InstructionTranslator.current_tx()
    output = translator.output
    lasting = (AttributeMutationExisting, ValueMutationExisting)
    return Trace(
        code=translator.f_code,
        globals=translator.f_globals,
        sources=tuple({guard.originating_source for guard in output.guards}),
        breaks=module.compile_subgraph_reason.graph_break,  # type: ignore[union-attr, arg-type]
        stores=any(isinstance(each.mutation_type, lasting) for each in output.side_effects._get_modified_vars()),
    )
