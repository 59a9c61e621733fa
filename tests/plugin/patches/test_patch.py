import asyncio
import inspect
import pkgutil
import sys
from pathlib import Path
from types import ModuleType

import pytest

from vllm_gaudi.plugin import patches
from vllm_gaudi.plugin.compat import ON_0_26
from vllm_gaudi.plugin.patches.patch import install, patch


@pytest.fixture
def target(monkeypatch):
    class Owner:
        def method(self, x):
            return [x]

        @staticmethod
        def static(x):
            return [x]

        @property
        def value(self):
            return []

        async def coroutine(self):
            return []

    module = ModuleType("target")
    module.Owner = Owner
    monkeypatch.setitem(sys.modules, "target", module)
    return Owner


def module_of(*declared):
    module = ModuleType("patches")
    vars(module).update({f"patch{number}": each for number, each in enumerate(declared)})
    return module


def appending(word):
    return lambda original, *args: [*original(*args), word]


def test_patches_of_one_target_nest_in_order_and_each_is_installed_once(target):
    module = module_of(*(patch("target:Owner.method")(appending(word)) for word in ("first", "second")))
    install(module)
    install(module)
    assert target().method(0) == [0, "first", "second"]


def test_each_kind_of_member_stays_of_its_kind(target):
    async def later(original, owner):
        return [*await original(owner), "ours"]

    declared = [patch(f"target:Owner.{name}")(appending("ours")) for name in ("static", "value")]
    install(module_of(*declared, patch("target:Owner.coroutine")(later)))
    assert (target().static(0), target().value, asyncio.run(target().coroutine())) == ([0, "ours"], ["ours"], ["ours"])
    assert inspect.iscoroutinefunction(target.coroutine)


def test_a_missing_target_is_an_error_unless_it_is_for_another_version(target):
    install(module_of(patch("target:Owner.moved", on_0_26=not ON_0_26)(appending("ours"))))
    with pytest.raises(AttributeError, match=r"has no target:Owner\.moved"):
        install(module_of(patch("target:Owner.moved")(appending("ours"))))


@pytest.mark.parametrize("subject", patches.MODULES)
def test_every_module_is_listed(subject):
    folder = Path(patches.__file__).parent / subject
    listing = (folder / "__init__.py").read_text()
    assert [found.name for found in pkgutil.iter_modules([str(folder)]) if f'"{found.name}"' not in listing] == []
