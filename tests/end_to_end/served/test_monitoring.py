import gzip

from tests.support.server import prompt, until
from vllm_gaudi.runner.monitor import STAGES


def test_tokens_and_stage_times_are_on_metrics(server):
    names = ("vllm_gaudi:real_tokens_total", "vllm_gaudi:padded_tokens_total")
    server.wait_until_idle()
    before = [server.metric(name) for name in names]
    server.tokens(prompt(20, "metrics"), 4)
    server.wait_until_idle()
    assert [server.metric(name) - then for name, then in zip(names, before, strict=True)] == [20 + 3, 12 + 3]
    assert all(server.metric("vllm_gaudi:stage_seconds_total", stage=stage) > 0 for stage in STAGES)


def test_a_profile_names_the_four_stages(server):
    assert server.http.post("/start_profile").status_code == 200
    server.tokens(prompt(5), 3)
    assert server.http.post("/stop_profile").status_code == 200
    trace = gzip.decompress(until(lambda: list(server.traces.glob("gaudi*.gz")), 60)[0].read_bytes()).decode()
    assert all(f'"vllm_gaudi.{stage}"' in trace for stage in STAGES)


def test_the_log_warns_once_of_intels_variables_and_not_of_ours(server):
    log = server.child.log
    assert log.count("have no effect here: VLLM_CONTIGUOUS_PA") == 1
    assert "Unknown vLLM environment variable" not in log
    assert log.count("Warm-up done") == 1
