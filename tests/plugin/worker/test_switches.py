"""Ways around that no other test takes. One start has them all, since each shows by itself."""

from tests.support.devices import needs_standin
from tests.support.models import tiny
from tests.support.offline import assert_answers, generate, open_llm, worker_of
from tests.support.processes import isolated

SWITCHES = {"VLLM_GAUDI_FUSED_CLAMPED_MOE": "0", "VLLM_GAUDI_ZERO_RESIDUAL": "0", "VLLM_GRAPH_RESERVED_MEM": "0.75"}


def serve(folder):
    llm = open_llm(folder, gpu_memory_utilization=0.8)
    free, total = worker_of(llm).hardware.memory()
    return generate(llm, logprobs=0), llm.collective_rpc("regions")[0], 1 - free / total


@needs_standin
def test_each_switch_has_its_effect():
    folder, judge = tiny("gpt_oss")
    env = {**SWITCHES, "STANDIN_BREAK": "clamped_moe", "STANDIN_MEMORY_GIB": "1", "VLLM_SKIP_WARMUP": "1"}
    answers, regions, used = isolated("hpu", serve, folder, env=env)
    assert_answers(judge, answers)
    assert (len(regions["replayed"]), regions["wrapped"]) == (2, 0)
    assert 0.8 * 0.25 < used < 0.25  # a quarter of the cache, beside the weights and the step's buffers
