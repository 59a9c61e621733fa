from types import SimpleNamespace

from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.processes import isolated


def scenario(folder):
    from vllm import SamplingParams
    from vllm.engine.arg_utils import EngineArgs
    from vllm.sampling_params import StructuredOutputsParams
    from vllm.v1.structured_output import StructuredOutputManager
    from vllm.v1.structured_output.request import StructuredOutputRequest

    from vllm_gaudi.plugin.patches.backports import grammar_backends
    from vllm_gaudi.plugin.patches.patch import install

    manager = StructuredOutputManager(EngineArgs(folder, dtype="float32").create_engine_config())
    install(grammar_backends)
    used = []
    for library in ("xgrammar", "guidance", "xgrammar"):
        params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="a"))
        params.structured_outputs._backend = library
        request = Request(
            sampling_params=params, structured_output_request=StructuredOutputRequest(params.structured_outputs)
        )
        manager.grammar_init(request)
        used.append(type(request.structured_output_request._grammar.result().grammar).__name__)
    return used


class Request(SimpleNamespace):
    """Unlike its base, it can be referred to weakly."""


def test_each_request_gets_the_library_that_validated_it():
    used = isolated(DEVICES[0], scenario, tiny("llama")[0])
    assert used == ["XgrammarGrammar", "GuidanceGrammar", "XgrammarGrammar"]
