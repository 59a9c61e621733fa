"""Lists the dispatcher's ops behind a Dynamo graph, by running it on its own fake tensors.

The bridge gets that list from AOTAutograd, which would double the time of a compile. Here writes stay in place, so
the rules follow memory rather than values.
"""

import contextlib
import re
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch._guards import detect_fake_mode
from torch.utils._python_dispatch import TorchDispatchMode

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_UNMARKED_VIEWS = {"_unsafe_view", "lift_fresh_copy"}


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def memory_of(tensor):
    """Equal for a tensor and all its views, while they live."""
    return tensor.untyped_storage()._cdata


def on_card(tensor):
    return tensor.device.type == "hpu"


def plain_name(name):
    """The name under which the tables list an op, whether it works in place or not."""
    if name == "_index_put_impl_":
        return "index_put"
    return name if name.endswith("__") else name.removesuffix("_")


def source_line(node):
    """The innermost line outside torch and the stand-in."""
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    lines = [f"{file}:{line}" for file, line in frames if "/torch/" not in file]
    return lines[-1] if lines else ""


@dataclass(eq=False)
class Op:
    target: object
    args: tuple
    kwargs: dict
    result: object
    node: torch.fx.Node  # the Dynamo node that it is part of

    @cached_property
    def is_control_flow(self):
        return isinstance(self.target, torch._ops.HigherOrderOperator)

    @cached_property
    def namespace(self):
        return self.target.namespace

    @cached_property
    def full_name(self):
        return f"{self.namespace}::{self.target.__name__.partition('.')[0]}"

    @cached_property
    def name(self):
        return plain_name(self.full_name.partition("::")[2])

    @cached_property
    def inputs(self):
        return tensors_in([self.args, list(self.kwargs.values())])

    @cached_property
    def outputs(self):
        return tensors_in(self.result)

    @cached_property
    def written(self):
        if self.is_control_flow or torch.Tag.inplace_view in self.target.tags:
            return []
        written = []
        for place, argument in enumerate(self.target._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                value = self.args[place] if place < len(self.args) else self.kwargs.get(argument.name)
                written += tensors_in(value)
        return written

    @cached_property
    def is_view(self):
        if self.namespace != "aten":
            return False
        return self.target.is_view or self.name in _UNMARKED_VIEWS or torch.Tag.inplace_view in self.target.tags

    @cached_property
    def computes(self):
        """Whether it makes the card do anything."""
        if self.is_view or (self.namespace == "aten" and self.name in _ALLOCATIONS):
            return False
        return any(on_card(tensor) for tensor in self.inputs + self.outputs)


@dataclass
class Trace:
    """Holds every tensor, so that no two of them are given the same memory."""

    inputs: list
    ops: list = field(default_factory=list)
    values: dict = field(default_factory=dict)  # of each Dynamo node
    outputs: list = field(default_factory=list)


class _Recorder(TorchDispatchMode):
    def __init__(self, ops):
        super().__init__()
        self.ops = ops
        self.node = None

    def __torch_dispatch__(self, target, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if target.namespace != "prim" and target.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:
                result = target.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = target(*args, **kwargs)
        op = Op(target, args, kwargs, result, self.node)
        asks_for_metadata = target.namespace == "prim" or op.name.startswith("sym_")
        if not asks_for_metadata:
            self.ops.append(op)
        return result


class _Walker(torch.fx.Interpreter):
    def __init__(self, module, trace):
        super().__init__(module, garbage_collect_values=False)
        self.trace = trace
        self.recorder = _Recorder(trace.ops)

    def run_node(self, node):
        example = node.meta.get("example_value")
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            self.trace.ops.append(Op(node.target, args, kwargs, example, node))
            return example
        if node.op == "get_attr" and example is not None:
            return example
        self.recorder.node = node
        with self.recorder:
            return super().run_node(node)


def trace_ops(module):
    inputs = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    trace = Trace(inputs)
    walker = _Walker(module, trace)
    examples = tensors_in([node.meta.get("example_value") for node in module.graph.nodes])
    fake_mode = examples[0].fake_mode if examples else detect_fake_mode()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))  # the graph may switch it
        stack.enter_context(fake_mode)
        stack.enter_context(fake_mode.shape_env.suppress_guards())
        stack.enter_context(fake_mode.shape_env.ignore_fresh_unbacked_symbols())
        stack.enter_context(torch._dispatch.python.enable_python_dispatcher())
        trace.outputs = tensors_in(walker.run(*inputs))
    trace.values = walker.env
    return trace
