"""Says which tokens survive min-p, top-k and top-p, as `ops.sampling.candidates` does, without sorting the vocabulary.

Both ways find the logit at the edge of top-p, and then cut through its ties by id. A row's top-k must be at most
MOST_TOP_K, or keep all.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_TOP_K = 128
_GROUP = 32
SMALLEST_VOCABULARY = 4 * MOST_TOP_K * _GROUP  # below it, sorting all is hardly more work
_PARTS = 4  # into which a round of the search cuts its range
_ROUNDS = 13  # which leave a range that is narrower than the step between neighbouring float32 logits
_LEAST_ODDS = 1e-14  # all tokens below this do not change a float32 sum


def candidates_among_best(logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Each row with a top-p must have a top-k too, so that the edge is among its best logits."""
    best, floor, odds = _above_floor(logits, temperature, min_p, top_k)
    wanted = _wanted_mass(odds, top_p)
    mass = _odds(best, best[:, :1], temperature, floor).cumsum(-1)
    edge = best.gather(1, (mass < wanted).sum(-1, keepdim=True).clamp(max=MOST_TOP_K - 1))
    return (logits >= floor) & ((top_p >= 1) | _within(logits, odds, edge, wanted))


def candidates_by_search(logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Narrows the range that holds the edge, with one pass over the row in each round."""
    best, floor, odds = _above_floor(logits, temperature, min_p, top_k)
    wanted = _wanted_mass(odds, top_p)
    high = best[:, :1]
    low = torch.where(odds > _LEAST_ODDS, logits, torch.inf).amin(-1, keepdim=True)
    shares = torch.arange(1, _PARTS, dtype=torch.float32, device=logits.device) / _PARTS
    for _ in range(_ROUNDS):
        marks = low + (high - low) * shares
        edge_is_above = _mass_above(logits[:, None], odds[:, None], marks[..., None])[..., 0] >= wanted
        low = torch.where(edge_is_above, marks, low).amax(-1, keepdim=True)
        high = torch.where(edge_is_above, high, marks).amin(-1, keepdim=True)
    edge = torch.where(logits <= high, logits, -torch.inf).amax(-1, keepdim=True)
    return (logits >= floor) & ((top_p >= 1) | _within(logits, odds, edge, wanted))


def _above_floor(logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the best logits in order, the least that min-p and top-k keep, and the odds of those that they keep."""
    best = _best(logits)
    last_kept = best.gather(1, top_k.long().clamp(max=MOST_TOP_K) - 1)
    of_top_k = torch.where(top_k <= MOST_TOP_K, last_kept, -torch.inf)
    floor = torch.maximum(best[:, :1] + temperature * min_p.log(), of_top_k)
    return best, floor, _odds(logits, best[:, :1], temperature, floor)


def _best(logits: Tensor) -> Tensor:
    """The best k logits lie within the k groups of neighbours that have the best maxima."""
    if lacking := -logits.shape[1] % _GROUP:
        logits = F.pad(logits, (0, lacking), value=-torch.inf)
    groups = logits.unflatten(1, (-1, _GROUP)).amax(-1).topk(MOST_TOP_K).indices
    members = groups[..., None] * _GROUP + torch.arange(_GROUP, device=logits.device)
    return logits.gather(1, members.flatten(1)).topk(MOST_TOP_K).values


def _odds(logits: Tensor, peak: Tensor, temperature: Tensor, floor: Tensor) -> Tensor:
    return torch.where(logits >= floor, ((logits - peak) / temperature).exp(), 0)


def _wanted_mass(odds: Tensor, top_p: Tensor) -> Tensor:
    """It is above 0, so that the best token is always needed."""
    return (top_p * odds.sum(-1, keepdim=True)).clamp(min=_LEAST_ODDS)


def _mass_above(logits: Tensor, odds: Tensor, edge: Tensor) -> Tensor:
    return torch.where(logits > edge, odds, 0).sum(-1, keepdim=True)


def _within(logits: Tensor, odds: Tensor, edge: Tensor, wanted: Tensor) -> Tensor:
    """Keeps all above the edge, and of those at it the lowest ids, for as long as the mass is short."""
    at_edge = logits == edge
    edge_odds = torch.where(at_edge, odds, 0)
    is_needed = edge_odds.cumsum(-1) - edge_odds < wanted - _mass_above(logits, odds, edge)
    return (logits > edge) | (at_edge & is_needed)
