import math
from types import SimpleNamespace

import pytest


def scenario():
    from vllm.entrypoints.generate.beam_search import utils
    from vllm.entrypoints.generate.beam_search.offline import BeamSearchOfflineMixin
    from vllm.entrypoints.generate.beam_search.online import BeamSearchOnlineMixin
    from vllm.exceptions import VLLMValidationError
    from vllm.sampling_params import BeamSearchParams

    from vllm_gaudi.plugin.patches.patch import install
    from vllm_gaudi.plugin.patches.requests import beam_check

    BeamSearchOnlineMixin.beam_search = lambda *arguments: "searched"
    utils.get_beam_search_score = lambda length, logprob: logprob / length
    install(beam_check)
    caller = SimpleNamespace(model_config=SimpleNamespace(is_encoder_decoder=False))
    caller.llm_engine = caller
    for penalty in (41, -1e308, math.nan):
        params = BeamSearchParams(2, 2)
        params.length_penalty = penalty
        with pytest.raises(VLLMValidationError, match="length_penalty"):
            BeamSearchOnlineMixin.beam_search(caller, "prompt", "id", params)
        with pytest.raises(VLLMValidationError, match="length_penalty"):
            BeamSearchOfflineMixin.beam_search(caller, ["prompt"], params)
    searched = BeamSearchOnlineMixin.beam_search(caller, "prompt", "id", BeamSearchParams(2, 2, length_penalty=-40))
    return searched, [utils.get_beam_search_score(length, -4.0) for length in (0, 2)]


def test_only_what_can_be_scored_is_searched(in_vllm):
    assert in_vllm(scenario) == ("searched", [-4.0, -2.0])
