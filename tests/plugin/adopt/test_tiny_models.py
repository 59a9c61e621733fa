"""A weight that is all zeros or all ones would hide a server that drops it."""

import pytest

from tests.support.devices import needs_0_36
from tests.support.families import FAMILIES, NEWER, RELATIVES
from tests.support.models import DENSE, IN_TRANSFORMERS_CODE, MOE, SPARSE, tiny
from tests.support.pooling import POOLING, tiny_pooler
from tests.support.vision import VISION, tiny_vision

MAKERS = {
    tiny: (*DENSE, *MOE, *SPARSE, *FAMILIES, *RELATIVES, *NEWER, *IN_TRANSFORMERS_CODE),
    tiny_vision: VISION,
    tiny_pooler: POOLING,
}
CASES = [
    pytest.param(make, name, marks=needs_0_36 if name in (*NEWER, "embedding_gemma2") else ())
    for make, names in MAKERS.items()
    for name in names
]


@pytest.mark.parametrize(("make", "name"), CASES)
def test_no_weight_is_neutral(make, name):
    weights = make(name)[1].model.state_dict()
    floats = {key: weight for key, weight in weights.items() if weight.is_floating_point()}
    assert [key for key, weight in floats.items() if (weight == 0).all() or (weight == 1).all()] == []
