import logging
from functools import partial

import pytest
import torch
from torch import nn

from tests.support.toy import Layer, Toy, toy_runner
from vllm_gaudi.compile.compiler import traces
from vllm_gaudi.model.residual import ZeroResidual, install_zero_residual
from vllm_gaudi.runner.warmup import probe


class TensorMeansUnreduced(Layer):
    """Silently wrong with zeros: a residual tells it that its input is one rank's share."""

    def forward(self, positions, hidden_states, residual):
        return super().forward(positions, hidden_states if residual is None else 2 * hidden_states, residual)


class FirstNormTakesOneArgument(Layer):
    def forward(self, positions, hidden_states, residual):
        if residual is not None and not residual.any():
            nn.Identity()(hidden_states, residual)
        return super().forward(positions, hidden_states, residual)


class NoResidualArgument(Layer):
    def forward(self, positions, hidden_states, carried):
        return super().forward(positions, hidden_states, carried)


def install(runner, **options):
    return install_zero_residual(
        runner.decoder.first_layers, partial(probe, runner), runner.decoder.zeros_like, **options
    )


@pytest.mark.parametrize(
    ("layer", "kept", "logged"),
    [
        (Layer, 1, "starts from a zero residual"),
        (TensorMeansUnreduced, 0, "the result differs"),
        (FirstNormTakesOneArgument, 0, "raises TypeError"),
        (NoResidualArgument, 0, ""),
    ],
)
def test_it_never_changes_a_result(device, caplog, layer, kept, logged):
    caplog.set_level(logging.INFO, "vllm.gaudi")
    runner = toy_runner(device, model=Toy(layer=layer))
    before = probe(runner)
    assert install(runner) == kept
    assert logged in caplog.text
    assert torch.equal(probe(runner), before)


def test_it_steps_back_if_another_rank_objects(cpu):
    runner = toy_runner(cpu)
    assert install(runner, all_ranks=lambda agreed: False) == 0
    assert not isinstance(runner.decoder.first_layers[0].forward, ZeroResidual)


def test_arguments_are_found_by_name_and_only_none_is_replaced():
    class Reordered(nn.Module):
        def forward(self, hidden_states, positions, residual=None, extra=None):
            return residual

    wrapper, hidden = ZeroResidual(Reordered(), torch.zeros_like), torch.ones(3)
    results = [
        wrapper(hidden, 0, None, 1),
        wrapper(hidden, 0),
        wrapper(positions=0, residual=None, hidden_states=hidden),
    ]
    assert all(torch.equal(result, torch.zeros(3)) for result in results)
    assert len({result.data_ptr() for result in results}) == 3
    assert wrapper(hidden, 0, hidden) is hidden


def test_the_first_layer_joins_the_graph_of_the_others_at_any_depth(device):
    def graphs(depth, wrapped):
        runner = toy_runner(device, compiled=True, model=Toy(depth))
        if wrapped:
            first = runner.decoder.first_layers[0]
            first.forward = ZeroResidual(first, runner.decoder.zeros_like)
        before = traces()
        probe(runner)
        return traces() - before

    assert graphs(2, True) == graphs(8, True) == graphs(2, False) - 1
