import logging
from functools import partial

import pytest
import torch
from torch import nn

from tests.support.toy import Layer, Toy, toy_runner
from vllm_gaudi.compile.compiler import count_traces
from vllm_gaudi.model.residual import ZeroResidual, fresh_zeros_like, install_zero_residual
from vllm_gaudi.runner.synthetic import probe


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


def install(runner, model, **options):
    return install_zero_residual([model.layers[0]], partial(probe, runner), **options)


@pytest.mark.parametrize(
    ("layer", "compiled", "kept", "logged"),
    [
        (Layer, True, 1, ["starts from a zero residual"]),
        (TensorMeansUnreduced, True, 0, ["the result differs"]),
        (FirstNormTakesOneArgument, False, 0, ["raises TypeError"]),
        (NoResidualArgument, True, 0, []),
    ],
)
def test_it_never_changes_a_result(device, caplog, layer, compiled, kept, logged):
    caplog.set_level(logging.INFO, "vllm.gaudi")
    model = Toy(layer=layer)
    runner = toy_runner(device, compiled, model)
    before = probe(runner)
    assert install(runner, model) == kept
    assert isinstance(model.layers[0].forward, ZeroResidual) == kept
    assert all(part in line for part, line in zip(logged, caplog.messages, strict=True))
    assert torch.equal(probe(runner), before)


def test_it_steps_back_if_another_rank_objects(cpu):
    model = Toy()
    assert install(toy_runner(cpu, model=model), model, all_ranks=lambda agreed: False) == 0
    assert not isinstance(model.layers[0].forward, ZeroResidual)


def test_a_layer_that_runs_twice_in_a_step_gets_fresh_zeros_each_time(cpu):
    model = Toy()
    runner = toy_runner(cpu, model=model)
    zeros = []
    model.layers[0].register_forward_pre_hook(lambda _, args: zeros.extend(map(fresh_zeros_like, [args[1]] * 2)))
    probe(runner)
    zeros[0].numpy()[:] = 1
    assert not zeros[1].any()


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
        torch._dynamo.reset()
        model = Toy(depth)
        runner = toy_runner(device, compiled=True, model=model)
        if wrapped:
            model.layers[0].forward = ZeroResidual(model.layers[0])
        before = count_traces()
        probe(runner)
        return count_traces() - before

    assert graphs(2, True) == graphs(8, True) == graphs(2, False) - 1
