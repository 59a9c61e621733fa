"""A symbolic size that is used as a value is a blocking upload."""

import pytest
import torch

from tests.standin_rules.tensors import bucketed, ramp
from tests.support.devices import needs_standin

pytestmark = needs_standin
# name: (function, uploads on today's software, uploads on 1.19)
USES = {
    "added": (lambda x: x + x.shape[0], 1, 1),
    "added twice": (lambda x: (x + x.shape[0]) * (x.shape[0] + 1), 2, 2),
    "floor division": (lambda x: x // x.shape[0], 1, 1),
    "scalar overload": (lambda x: torch.ops.aten.add.Scalar(x, x.shape[0]), 0, 1),
    "compared": (lambda x: x < x.shape[0], 0, 1),
    "fill value": (lambda x: torch.full((3,), x.shape[0], device="hpu"), 0, 1),
    "bound of a range": (lambda x: torch.arange(x.shape[0], device="hpu"), 0, 0),
    "bound of a slice": (lambda x: x[: x.shape[0] - 1] * 2, 0, 0),
    "bound of a clamp": (lambda x: x.clamp(max=x.shape[0]), 0, 0),
    "within a shape": (lambda x: x.view(x.shape[0], 1) * 2, 0, 0),
    "a constant": (lambda x: x + 5, 0, 0),
}


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("use", USES)
def test_which_uses_of_a_size_are_uploaded(standin, monkeypatch, use, old):
    function, uploads, old_uploads = USES[use]
    torch._dynamo.reset_code(function.__code__)
    if old:
        monkeypatch.setenv("STANDIN_SOFTWARE", "1.19.0.561")
    cost = standin.compiled_cost(function, bucketed(ramp(5)))
    assert cost["hidden_uploads"] == (old_uploads if old else uploads)
    assert cost["graph_calls"] == 1


def test_each_launch_uploads_again_and_the_line_is_named_once(standin):
    def advance(cursor, blocks):
        return cursor + blocks.shape[0]

    compiled = standin.compile(advance)
    cursor = ramp(1)
    blocks = bucketed(ramp(5))
    cost = standin.cost(lambda: [compiled(cursor, blocks) for _ in range(3)])
    assert cost["hidden_uploads"] == 3
    assert cost["copies_to_device"] == 0
    assert standin.result[0].item() == 5
    (finding,) = standin.findings()
    assert "aten.add.Tensor" in finding
    assert finding.endswith(f"{__file__}:{advance.__code__.co_firstlineno + 1}")


def test_a_host_tensor_without_axes_is_uploaded(standin):
    assert standin.compiled_cost(lambda x, scale: x * scale, ramp(4), torch.tensor(2.0))["hidden_uploads"] == 1


def test_an_index_on_the_host_is_an_upload_and_any_other_host_tensor_is_refused(standin):
    table = ramp(5)
    on_host = torch.tensor([4, 0])
    assert standin.cost(table.__getitem__, on_host)["copies_to_device"] == 1
    assert torch.equal(standin.result.cpu(), table.cpu()[on_host])
    with pytest.raises(RuntimeError, match="Expected all tensors on hpu"):
        table.index_select(0, on_host)
