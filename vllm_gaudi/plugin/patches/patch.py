"""Defines the way in which the plugin changes a function of vLLM's."""

import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from vllm_gaudi.plugin.compat import ON_0_26, VERSION

Original = Callable[..., Any]


@dataclass
class Patch:
    """It is a replacement for one function.

    It gets the function that it replaces, and then that function's arguments.
    """

    target: str
    on_0_26: bool | None
    if_imported: bool
    replacement: Original
    is_installed: bool = False

    def install(self) -> None:
        """Patches of one target nest, and the one that is installed last runs first."""
        if self.is_installed or self.on_0_26 not in (None, ON_0_26):
            return
        module_name, _, path = self.target.partition(":")
        if self.if_imported and module_name not in sys.modules:
            return
        owner_path, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(f"{module_name}:{owner_path}")
        if name not in vars(owner):
            raise AttributeError(f"vLLM {VERSION} has no {self.target}, which {self.replacement.__module__} patches.")
        setattr(owner, name, self._around(vars(owner)[name]))
        self.is_installed = True

    def _around(self, original: Any) -> Any:
        if isinstance(original, property):
            return property(self._around(original.fget))
        if isinstance(original, staticmethod | classmethod):
            return type(original)(self._around(original.__func__))

        def call(*args: object, **kwargs: object) -> object:
            return self.replacement(original, *args, **kwargs)

        async def call_and_await(*args: object, **kwargs: object) -> object:
            return await self.replacement(original, *args, **kwargs)

        return functools.wraps(original)(call_and_await if inspect.iscoroutinefunction(original) else call)


def patch(target: str, on_0_26: bool | None = None, if_imported: bool = False) -> Callable[[Original], Patch]:
    """Declares a patch of `module:function` or `module:Class.method`.

    With `on_0_26`, it is for that vLLM alone, or for all later ones.
    With `if_imported`, a process that has not imported the module is left without it.
    """
    return functools.partial(Patch, target, on_0_26, if_imported)


def install(module: ModuleType) -> None:
    """Installs a module's patches from the top down, or those of each module that a package lists in `MODULES`."""
    for name in getattr(module, "MODULES", ()):
        install(importlib.import_module(f"{module.__name__}.{name}"))
    for member in vars(module).values():
        if isinstance(member, Patch):
            member.install()
