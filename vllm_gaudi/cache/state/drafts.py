"""Advances states by a token and its drafts, of which only the next step knows how many were accepted.

So a row's state lags by one step, and the row keeps that step's inputs. A step first advances the state by those that
were accepted, and stores it. It then works out its own results, and stores no state for them. All of it is traced.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_gaudi.cache.state.spec import StateSpec, read_states, write_states
from vllm_gaudi.ops.bounds import bounded
from vllm_gaudi.ops.recurrence import Recurrence, Terms, advance_run
from vllm_gaudi.step.layout import StateRows
from vllm_gaudi.step.opaque import Stored


class Unverified(NamedTuple):
    """Holds for each row what its state has not yet seen."""

    inputs: Tensor  # [rows, tokens of a decode, channels + gates]
    positions: Tensor  # int32 [rows]: of the first of those, which is where the state stands


def advance_with_drafts(
    spec: StateSpec,
    inputs: Tensor,
    listed: StateRows,
    positions: Tensor,
    states: Stored,
    pending: Unverified,
    weights: Sequence[Tensor],
) -> Tensor:
    """`listed` and the true `positions` have an entry for each token, as the inputs have."""
    width = pending.inputs.shape[1]
    rows, earliest, first_positions = (column.reshape(-1, width)[:, 0] for column in (*listed, positions))
    accepted = (first_positions - pending.positions.index_select(0, rows)).clamp(0, width)[:, None]
    is_accepted = torch.arange(width, device=inputs.device) < accepted
    earlier = torch.where(is_accepted[..., None], pending.inputs.index_select(0, rows), 0).float()
    # A token's result weighs later drafts by zero, which a NaN among them would beat.
    new = bounded(inputs).unflatten(0, (-1, width))

    own = read_states(states, rows, earliest)
    earlier_window = torch.cat((own[0], earlier[..., : spec.channels]), dim=1)
    kept = accepted + torch.arange(spec.kernel - 1, device=inputs.device)
    own[0] = earlier_window.gather(1, kept[..., None].expand(-1, -1, spec.channels))
    output = spec.convolve(torch.cat((own[0], new[..., : spec.channels].float()), dim=1), weights)
    if spec.recurrence:
        convolved = spec.convolve(earlier_window, weights)
        _, own[1] = _advance_rows(spec.recurrence, convolved, earlier, is_accepted, own[1], weights[2:])
        output, _ = _advance_rows(spec.recurrence, output, new, torch.ones_like(is_accepted), own[1], weights[2:])
    write_states((*states, *pending), rows, (*own, new, first_positions))
    return output.flatten(0, 1).to(spec.dtype)


def _advance_rows(
    recurrence: Recurrence, convolved: Tensor, inputs: Tensor, real: Tensor, states: Tensor, weights: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Takes and gives [rows, tokens, ...], and the states. The heads of all rows go as those of one run."""
    _, width, channels = convolved.shape
    gates = inputs[..., channels:].flatten(0, 1).float()
    terms = recurrence.terms(F.silu(convolved).flatten(0, 1), gates, *weights)

    def as_one_run(by_token: Tensor) -> Tensor:
        return by_token.unflatten(0, (-1, width)).transpose(0, 1).flatten(1, 2)

    joined: list[Any] = [None if term is None else as_one_run(term) for term in terms]
    real_by_head = as_one_run(real.reshape(-1, 1).expand(-1, recurrence.heads))
    output, after = advance_run(Terms(*joined), real_by_head, states.flatten(0, 1), width)
    by_row = output.unflatten(1, (-1, recurrence.heads)).transpose(0, 1).flatten(2)
    return by_row, after.unflatten(0, (-1, recurrence.heads))
