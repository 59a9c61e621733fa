"""Records a step's launches, and for each of their ops what it reads, writes and computes."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_gaudi.cli.plan.ledger import OPAQUE, is_composite
from vllm_gaudi.step.opaque import run_opaque

_PRODUCTS = ("matmul", "linear", "mm", "bmm", "addmm")  # kept whole: a card needs no copy of a transposed input
_GATHERS = ("index_select", "gather", "embedding", "index")
_SCATTERS = ("index_copy_", "index_reduce_", "index_add_")
_SORTS = ("sort", "topk")
_FREE = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "arange", "scalar_tensor")
_LONGEST_FUSED_REDUCTION = 1 << 14  # numbers; a vector engine cannot hold more of them while it sums
# Guessed vector instructions for each number. Any other op takes one.
_INSTRUCTIONS = {
    **dict.fromkeys(("div", "rsqrt", "reciprocal", "nan_to_num", "rms_norm", "rotary"), 4),
    **dict.fromkeys(("exp", "exp2", "log", "tanh", "sigmoid", "silu", "gelu", "cumsum"), 8),
    **dict.fromkeys(("_softmax", "_log_softmax", "softplus"), 12),
}


class Product(NamedTuple):
    """It is `batch` products of [rows, inner] and [inner, columns]."""

    batch: int
    rows: int
    inner: int
    columns: int
    dtype: torch.dtype


class Read(NamedTuple):
    maker: "Op | None"  # None for what was there before the step
    storage: int
    offset: int
    size: int  # in bytes


@dataclass(eq=False)
class Op:
    name: str
    fuses: bool = False  # with the vector ops before it
    ends_kernel: bool = True
    lanes: float = 0  # vector operations on 16 bits
    products: Sequence[Product] = ()
    held_experts: int = 0
    slowdown: float = 1.0
    sent: int = 0  # bytes of a collective
    reads: Sequence[Read] = ()
    written: int = 0
    lasts: bool = False  # whether it writes to something that outlives the step
    shapes: tuple[torch.Size, ...] = ()


@dataclass(eq=False)
class Launch:
    """It is a recipe, or an op by itself."""

    name: str
    ops: list[Op] = field(default_factory=list)


def bytes_of(tensor: Tensor) -> int:
    """A broadcast axis is read once."""
    return prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step) * tensor.itemsize


class Recorder(TorchDispatchMode):
    """It must be used within a `Ledger`."""

    active: ClassVar["Recorder | None"] = None

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []
        self._makers = weakref.WeakKeyDictionary[UntypedStorage, Op]()
        self._graph: str | None = None  # that is running
        self._recipe: Launch | None = None  # of that graph, until an eager op cuts it

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Launch]]:
        Recorder.active = self
        try:
            with self:
                yield self.launches
        finally:
            Recorder.active = None

    def run_graph(self, name: str, function: Callable[[], object]) -> object:
        """A graph that another calls is part of that one."""
        if self._graph:
            return function()
        with self._within(name):
            return function()

    @contextlib.contextmanager
    def _within(self, graph: str | None) -> Iterator[None]:
        outer = self._graph
        self._graph = graph
        self._recipe = None
        yield
        self._graph = outer
        self._recipe = None

    def add(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sequence[int] = ()) -> None:
        """`sizes` are the bytes that it reads of each input, if not all."""
        op.reads = [
            Read(self._makers.get(storage := tensor.untyped_storage()), id(storage), int(tensor.storage_offset()), size)
            for tensor, size in zip(inputs, sizes or map(bytes_of, inputs), strict=True)
        ]
        op.written = op.written or sum(map(bytes_of, outputs))
        op.shapes = tuple(tensor.shape for tensor in (*inputs[:2], *outputs))
        if not op.lasts:
            self._makers.update((tensor.untyped_storage(), op) for tensor in outputs)
        if self._recipe is None:
            self._recipe = Launch(self._graph or op.name)
            self.launches.append(self._recipe)
        self._recipe.ops.append(op)
        if self._graph is None:
            self._recipe = None

    def add_vector_op(
        self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], lasts: bool = False
    ) -> None:
        largest = max((*inputs, *outputs), key=lambda tensor: (tensor.numel(), tensor.itemsize))
        lanes = largest.numel() * (2 if largest.itemsize > 2 else 1) * _INSTRUCTIONS.get(name, 1)
        reduces_much = largest.numel() > _LONGEST_FUSED_REDUCTION * outputs[0].numel()
        self.add(Op(name, fuses=True, ends_kernel=reduces_much, lanes=lanes, lasts=lasts), inputs, outputs)

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Any = (), kwargs: dict[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        if op is OPAQUE:
            with self._within(None), self:
                return run_opaque(*args)
        if is_composite(op) and name not in _PRODUCTS:
            with self:
                return op.decompose(*args, **kwargs)
        result = op(*args, **kwargs)
        if op.is_view or name in _FREE:
            return result
        given = _tensors_in((args, kwargs))
        made = _tensors_in(result)
        if made and all(tensor.is_meta for tensor in (*given, *made)):  # a copy to or from the host is no launch
            self._record(op, name, given, made)
        return result

    def _record(self, op: OpOverload, name: str, given: list[Tensor], made: list[Tensor]) -> None:
        result = made[0]
        if op.namespace == "c10d":
            with self._within(None):
                self.add(Op(name, sent=bytes_of(result)), given[-1:], made[:1])
        elif name in _PRODUCTS:
            left, right = given[1:] if name == "addmm" else given[:2]
            self.add(Op(name, products=[product_of(left, right, result)]), given, made)
        elif name in _GATHERS:
            size = bytes_of(result)
            self.add(Op(name, lanes=size / 2), given[:1], made, [min(size, bytes_of(given[0]))])
        elif name in _SCATTERS:
            size = bytes_of(given[-1])
            self.add(Op(name, lanes=size / 2, written=size, lasts=True), given[-1:], made)
        elif name in _SORTS:
            self.add(Op(name, lanes=_sorting_lanes(given[0], result)), given, made)
        else:
            lasts = op._schema.is_mutable and result.untyped_storage() not in self._makers
            self.add_vector_op(name, given[1:] if name == "copy_" else given, made, lasts)


def product_of(left: Tensor, right: Tensor, result: Tensor) -> Product:
    columns = result.shape[-1]
    rows = left.shape[-2] if right.dim() > 2 else result.numel() // columns
    return Product(result.numel() // (rows * columns), rows, left.shape[-1], columns, left.dtype)


def _sorting_lanes(values: Tensor, kept: Tensor) -> int:
    """Guesses a bitonic network on runs as long as what is kept, with four instructions on 32 bits for each stage."""
    bits = (kept.shape[-1] - 1).bit_length()
    return values.numel() * 8 * (bits * (bits + 1) // 2 + bits)


def _tensors_in(values: object) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]
