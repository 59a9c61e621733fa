"""The tests of this folder share one compiled, warmed server per device. Its cache is small enough to preempt."""

import pytest

from tests.support.server import Server
from vllm_gaudi.plugin.compat import ON_0_26

FLAGS = (
    "--max-model-len 500 --max-num-batched-tokens 32 --num-gpu-blocks-override 40 --enable-prompt-tokens-details "
    "--enable-auto-tool-choice --tool-call-parser hermes --profiler-config.profiler=torch "
    "--profiler-config.torch_profiler_with_stack=false --profiler-config.ignore_frontend=true"
)
if not ON_0_26:
    FLAGS += " --enable-scale-out"  # for the token and render routes
ENV = {"VLLM_CONTIGUOUS_PA": "true", "VLLM_DEFRAG": "1", "VLLM_GAUDI_ZERO_RESIDUAL": " 'On' "}


@pytest.fixture(scope="package")
def shared_server(device_type, tmp_path_factory):
    traces = tmp_path_factory.mktemp("traces")
    with Server(device_type, f"{FLAGS} --profiler-config.torch_profiler_dir={traces}", env=ENV) as server:
        server.traces = traces
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.assert_well()
    shared_server.assert_nothing_compiled()
