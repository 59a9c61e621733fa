"""Tells in a few microseconds that nothing which Dynamo guards has changed, apart from a call's own arguments.

Dynamo walks to each value and tests it. A watch walks once, and then asks only whether any dict along the way has been
written to, or any other link leads elsewhere. That is stricter than the guards, so a broken watch proves nothing: the
call then goes through Dynamo.
"""

import functools
import gc
from collections import OrderedDict
from collections.abc import Callable, Iterable, MutableSequence, MutableSet, Sequence
from contextvars import ContextVar
from itertools import compress, repeat
from operator import is_, ne
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType

from torch import Tensor
from torch._C._dynamo.guards import GlobalStateGuard, TensorGuards, dict_version
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.source import AttrSource, GlobalSource, LocalSource, TypeSource
from torch._guards import Source

from vllm_gaudi.compile.trace import Trace

LIVE_FIELDS = (Tensor, tuple, int)  # of a context: those that a replay checks
_MISSING = object()
_LIVE = object()  # an argument, the context, or a part of either: the replay itself checks those
_FUNCTION_FIELDS = ("__code__", "__defaults__", "__kwdefaults__")
_WATCHED_OR_FIXED = (Tensor, dict, MappingProxyType, MutableSequence, MutableSet, tuple, frozenset, type(None))


class CannotReplay(Exception):
    """The message completes "It is not replayed, because"."""


def guard_tensors(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Gives a test that as many distinct tensors have these types, devices, dtypes, shapes and strides."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _age(dicts: Iterable[dict]) -> int:
    """A write gives a dict a version above all earlier ones, so this sum stays only while none is written to."""
    return sum(map(dict_version, dicts))


class _Namespaces:
    """Holds the names that were read from modules. Others write to those too, so a new version alone breaks nothing."""

    def __init__(self, names: Iterable[tuple[dict[str, object], str]]) -> None:
        self._namespaces: list[dict[str, object]] = []
        self._values: dict[int, dict[str, object]] = {}  # by a namespace's id
        for namespace, name in names:
            if id(namespace) not in self._values:
                self._namespaces.append(namespace)
            self._values.setdefault(id(namespace), {})[name] = namespace.get(name, _MISSING)
        self._versions = list(map(dict_version, self._namespaces))
        self._age = sum(self._versions)

    def hold(self) -> bool:
        if _age(self._namespaces) == self._age:
            return True
        versions = list(map(dict_version, self._namespaces))
        for namespace in compress(self._namespaces, map(ne, versions, self._versions)):
            for name, value in self._values[id(namespace)].items():
                if namespace.get(name, _MISSING) is not value:
                    return False
        self._versions = versions
        self._age = sum(versions)
        return True


class Watch:
    def __init__(self, trace: Trace, function: object, context: object) -> None:
        found = _Walk(trace, function, context)
        self.tensor_ids = frozenset(found.tensors)
        self._tensors = list(found.tensors.values())
        self._tensors_match = guard_tensors(self._tensors)
        self._torch_state_matches = GlobalStateGuard().check
        self._namespaces = _Namespaces(found.global_names)
        self._collections = [(collection, list(collection)) for collection in found.collections.values()]

        self._variables = [(variable, variable.get(_MISSING)) for variable in found.variables]

        self._dicts = list(found.dicts.values())
        self._age = _age(self._dicts)

        self._objects = list(found.objects.values())
        self._types = list(map(type, self._objects))

        attributes = {(id(owner), name): owner for owner, name in found.attributes}
        self._owners = list(attributes.values())
        self._names = [name for _, name in attributes]
        self._attributes = list(map(getattr, self._owners, self._names, repeat(_MISSING)))

    def holds(self) -> bool:
        for now, then in self._collections:
            if len(now) != len(then) or not all(map(is_, now, then)):
                return False
        for variable, value in self._variables:
            if variable.get(_MISSING) is not value:
                return False
        return (
            _age(self._dicts) == self._age
            and list(map(type, self._objects)) == self._types
            and all(map(is_, map(getattr, self._owners, self._names, repeat(_MISSING)), self._attributes))
            and self._namespaces.hold()
            and self._tensors_match(*self._tensors)
            and self._torch_state_matches()
        )


class _Walk:
    """Follows each of a trace's sources from one function's own object and closure. The dicts are keyed by id."""

    def __init__(self, trace: Trace, function: object, context: object) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.dicts: dict[int, dict] = {}
        self.collections: dict[int, MutableSequence | MutableSet] = {}
        self.variables: set[ContextVar[object]] = set()  # newer torch keeps its config in these
        self.attributes: list[tuple[object, str]] = []  # each an owner and a name
        self.objects: dict[int, object] = {}  # whose class could be changed
        self.global_names: list[tuple[dict[str, object], str]] = []  # each a module's namespace and a name
        self._globals = trace.globals
        self._context = context
        self._values: dict[Source, object] = {}

        plain = getattr(function, "__func__", function)
        if not isinstance(plain, FunctionType) or plain.__code__ is not trace.code:
            raise CannotReplay("Dynamo traced another function in its place")
        cells = dict(zip(trace.code.co_freevars, plain.__closure__ or (), strict=True))
        self.attributes += [(plain, name) for name in _FUNCTION_FIELDS]
        self.attributes += [(cell, "cell_contents") for cell in cells.values()]
        self._locals = {name: cell.cell_contents for name, cell in cells.items()}
        if isinstance(function, MethodType):
            self._locals[trace.code.co_varnames[0]] = function.__self__
        self._scope = {**_get_closure_vars(), "L": self._locals, "G": trace.globals}

        for source in trace.sources:
            if source.name:  # those without one stand for torch's own state
                self._visit(source)

    def _visit(self, source: Source) -> object:
        if source not in self._values:
            value = self._follow(source)
            self._values[source] = value
            self._watch_contents(value)
        return self._values[source]

    def _follow(self, source: Source) -> object:
        """Gives the source's value. Whatever could make it lead elsewhere is watched from now on."""
        if isinstance(source, LocalSource):
            return self._locals.get(source.local_name, _LIVE)
        base = self._visit(source.base) if hasattr(source, "base") else None
        if base is _LIVE or self._is_context(base):
            if isinstance(source, AttrSource):
                _require_live(base, source.member)
            return _LIVE
        if isinstance(source, AttrSource):
            return self._follow_attribute(base, source.member)
        try:
            value = eval(_compiled(source.name), self._scope)
        except Exception as error:
            raise CannotReplay(f"{source.name} cannot be watched") from error
        if value is not base and not self._is_context(value):
            self._watch_link(source, base)
        return value

    def _watch_link(self, source: Source, base: object) -> None:
        """Watches a link that is no plain attribute. Most are items of a container, which is watched already."""
        if isinstance(source, GlobalSource):
            self.global_names.append((self._globals, source.global_name))
        elif isinstance(base, FunctionType):
            self.attributes += [(base, name) for name in _FUNCTION_FIELDS if name in source.name]
        elif isinstance(base, type):
            self._watch_class(base)
        elif isinstance(base, ContextVar):
            self.variables.add(base)
        elif isinstance(source, TypeSource):
            self.objects[id(base)] = base
        elif not isinstance(base, _WATCHED_OR_FIXED) and _own_dict(base) is None:
            raise CannotReplay(f"{source.name} lies within a {type(base).__name__}, which cannot be watched")

    def _follow_attribute(self, owner: object, name: str) -> object:
        value = getattr(owner, name, _MISSING)
        if self._is_context(value) or name in (_own_dict(owner) or ()):
            return value
        if isinstance(owner, ModuleType) and name in vars(owner):
            self.global_names.append((vars(owner), name))
        elif value is getattr(owner, name, _MISSING):
            self.attributes.append((owner, name))
        elif isinstance(value, MethodType) or name == "__dict__":  # made anew each time, from what a class holds
            self._watch_class(owner if isinstance(owner, type) else type(owner))
        elif not isinstance(owner, Tensor):
            raise CannotReplay(f"{name} of a {type(owner).__name__} is a new object each time")
        return value

    def _watch_contents(self, value: object) -> None:
        if self._is_context(value):
            return
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value
        elif isinstance(value, dict):
            self.dicts[id(value)] = value
        elif isinstance(value, MappingProxyType):  # the read-only face of a class's dict
            self._watch_contents(gc.get_referents(value)[0])
        elif isinstance(value, MutableSequence | MutableSet):
            self.collections[id(value)] = value
        own = _own_dict(value)
        if own is not None:
            self.dicts[id(own)] = own
            self.objects[id(value)] = value

    def _watch_class(self, kind: type) -> None:
        for ancestor in kind.__mro__:
            self._watch_contents(vars(ancestor))

    def _is_context(self, value: object) -> bool:
        return value is not None and value is self._context


def _require_live(owner: object, name: str) -> None:
    """A replay checks a live tensor's own properties and the context's live fields, and nothing else of either."""
    if owner is _LIVE:
        if not hasattr(Tensor, name):
            raise CannotReplay(f"it reads the attribute {name} of an argument")
    elif name in vars(owner) and not isinstance(getattr(owner, name), LIVE_FIELDS):
        raise CannotReplay(f"it reads the context's {name}, which is no tensor")


def _own_dict(value: object) -> dict[str, object] | None:
    """Gives None where only the names that were read are watched: others write to these, or they seldom have any."""
    by_name = isinstance(value, ModuleType | type | Tensor | FunctionType) or type(value) is OrderedDict
    return None if by_name else getattr(value, "__dict__", None)


@functools.cache
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<guard source>", "eval")
