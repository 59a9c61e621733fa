import pytest
import torch

from tests.support.devices import load_bridge


class Standin:
    """Compiles functions as the plugin does, and says what a call has cost."""

    def __init__(self):
        self.compiler = load_bridge()._compile
        self.findings = self.compiler.findings
        self.unknown_ops = self.compiler.unknown_ops
        self.result = None

    def compile(self, function, **options):
        options = {"force_static_compile": True, **options}
        return torch.compile(function, backend="hpu_backend", dynamic=False, fullgraph=True, options=options)

    def cost(self, function, *args):
        """The growth of each counter. What the function returned is kept as `result`."""
        self.compiler.clear_findings()
        before = self.compiler.snapshot()
        self.result = function(*args)
        return {name: value - before[name] for name, value in self.compiler.snapshot().items()}

    def compiled_cost(self, function, *args, **options):
        return self.cost(self.compile(function, **options), *args)


@pytest.fixture
def standin():
    standin = Standin()
    with torch.inference_mode():
        yield standin
    standin.compiler.clear_findings()
