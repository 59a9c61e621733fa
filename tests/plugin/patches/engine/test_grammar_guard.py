import numpy as np
import pytest
import torch

from tests.support.models import EOS, VOCABULARY, tiny

OTHER_END = EOS + 3


def compiled(folder, library, **grammar):
    from vllm import EngineArgs, SamplingParams
    from vllm.sampling_params import StructuredOutputsParams
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager

    manager = StructuredOutputManager(EngineArgs(folder, dtype="float32").create_engine_config())
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**grammar))
    params.structured_outputs._backend = library
    params.update_from_generation_config({"eos_token_id": [EOS, OTHER_END]}, EOS)
    request = Request("id", [1], params, None)
    manager.grammar_init(request)
    return request, request.structured_output_request._grammar.result()


def fail_to_compile(folder):
    request, grammar = compiled(folder, "xgrammar", regex="(")
    return grammar.accept_tokens("id", [1]), request.stop_reason


def test_a_failure_to_compile_ends_the_request_with_its_reason(in_patched_vllm):
    accepted, reason = in_patched_vllm(fail_to_compile, tiny("llama")[0])
    assert not accepted
    assert reason.startswith("The grammar cannot go on: ")


def end_with_the_other_token(folder, library):
    _, grammar = compiled(folder, library, regex="a")
    allowed = []
    for token in (64, OTHER_END):
        grammar.fill_bitmask(torch.empty(1, VOCABULARY // 32, dtype=torch.int32), 0)
        allowed.append(np.flatnonzero(grammar.allowed()).tolist())
        assert grammar.accept_tokens("id", [token])
    return allowed, grammar.is_terminated()


@pytest.mark.parametrize("library", ["xgrammar", "guidance"])
def test_a_finished_grammar_allows_each_of_the_models_end_tokens(in_patched_vllm, library):
    assert in_patched_vllm(end_with_the_other_token, tiny("llama")[0], library) == ([[64], [EOS, OTHER_END]], True)
