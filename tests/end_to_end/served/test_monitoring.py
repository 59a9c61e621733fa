import gzip
import json
import re
import shutil
import subprocess
import time
from importlib import metadata

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.devices import ROOT
from tests.support.server import free_port, prompt, until
from vllm_gaudi.runner.monitor import STAGES


def test_tokens_and_stage_times_are_on_metrics(server, device_type):
    names = ("vllm_gaudi:real_tokens_total", "vllm_gaudi:padded_tokens_total")
    server.wait_until_idle()
    before = [server.metric(name) for name in names]
    server.tokens(prompt(20, "metrics"), 4)
    server.wait_until_idle()
    real, padding = (server.metric(name) - then for name, then in zip(names, before, strict=True))
    fewest_rows = {"cpu": 2, "hpu": 8}[device_type]
    assert (real, padding) == (20 + 3, 12 + 3 * (fewest_rows - 1))
    assert all(server.metric("vllm_gaudi:stage_seconds_total", stage=stage) > 0 for stage in STAGES)


def test_the_manuals_metrics_are_there_with_their_labels(server):
    model = server.http.get("/v1/models").json()["data"][0]["id"]
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    ours = [each for family in families for each in family.samples if each.name.startswith("vllm_gaudi:")]
    page = (ROOT / "docs" / "monitoring.md").read_text()
    in_tables = set(re.findall(r"vllm_gaudi:\w+", " ".join(re.findall(r"(?m)^\| (.*?) \|", page))))
    assert {each.name for each in ours if not each.name.endswith("_created")} == in_tables
    assert all({"model_name": model, "engine": "0"}.items() <= each.labels.items() for each in ours)


def test_the_device_its_memory_and_the_warm_up_are_on_metrics(server, device_type):
    version = metadata.version("vllm-gaudi")
    card, software = re.findall(r"The card is a (\w+), with Gaudi software (.+)\.|$", server.child.log)[0]
    assert bool(card) == bool(software) == (device_type == "hpu")
    assert server.metric("vllm_gaudi:device_info", device=device_type, version=version, card=card, software=software)
    assert f"This is vllm_gaudi {version} on vLLM" in server.child.log.partition("EngineCore")[0]
    assert (
        0 < server.metric("vllm_gaudi:device_memory_used_bytes") < server.metric("vllm_gaudi:device_memory_total_bytes")
    )
    planned, done, seconds = re.search(
        r"Warming up: (\d+) steps.*done on \w+: (\d+) steps.*? in ([\d.]+) s", server.child.log, re.DOTALL
    ).groups()
    assert planned == done
    assert server.metric("vllm_gaudi:warmup_seconds") >= float(seconds) - 0.1


def test_each_metric_of_the_dashboard_is_served(server):
    panels = json.loads((ROOT / "deploy" / "grafana.json").read_text())["panels"]
    model = server.http.get("/v1/models").json()["data"][0]["id"]
    server.tokens(prompt(5), 3)
    for target in (target for panel in panels for target in panel["targets"]):
        names = re.findall(r"(\w+:\w+)\{model_name", target["expr"])
        assert names, target
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        served = {each.name for family in families for each in family.samples if each.labels.get("model_name") == model}
        assert set(names) <= served


ALERTS = ROOT / "deploy" / "alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_each_metric_and_label_of_an_alert_is_served(server, rule):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    served = {each.name: each.labels for family in families for each in family.samples}
    selectors = re.findall(r"(vllm\w*:\w+)(?:\{(\w+)=)?", rule["expr"])
    assert selectors
    for name, label in selectors:
        assert {label or "engine", *re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])} <= {
            *served[name],
            "instance",
        }


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus on the PATH")
def test_prometheus_raises_the_alerts_that_apply(server, device_type, tmp_path):
    scrape = {"job_name": "server", "static_configs": [{"targets": [server.url.removeprefix("http://")]}]}
    often = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = {"global": often, "rule_files": [str(ALERTS)], "scrape_configs": [scrape]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"

    def rules():
        answer = httpx.get(f"http://{address}/api/v1/rules", trust_env=False).json()
        return [rule for group in answer["data"]["groups"] for rule in group["rules"]]

    def raised():
        return {rule["name"] for rule in rules() if rule["alerts"]}

    command = ["prometheus", f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as prometheus:
        try:
            assert any("Server is ready" in line for line in prometheus.stderr)
            server.wait_until_idle()
            time.sleep(10)  # for some scrapes
            assert [rule["health"] for rule in rules()] == ["ok"] * len(RULES)
            assert raised() == ({"GaudiServesOnTheCpu"} if device_type == "cpu" else set())
            server.assert_right([(prompt(150, number), 200) for number in range(4)])
            until(lambda: "GaudiPreemptsRequests" in raised(), 20)
        finally:
            prometheus.kill()


def test_every_layer_is_replayed_and_the_first_starts_from_zeros(server):
    (before,) = server.ask_workers("regions")
    server.tokens(prompt(5), 10)
    (after,) = server.ask_workers("regions")
    assert after["wrapped"] == after["in_vllms_code"]
    assert [now - then >= 9 for now, then in zip(after["replayed"], before["replayed"], strict=True)] == [True, True]


def test_a_profile_names_the_four_stages(server):
    assert server.http.post("/start_profile").status_code == 200
    server.tokens(prompt(5), 3)
    assert server.http.post("/stop_profile").status_code == 200
    trace = gzip.decompress(until(lambda: list(server.traces.glob("gaudi*.gz")), 60)[0].read_bytes()).decode()
    assert all(f'"vllm_gaudi.{stage}"' in trace for stage in STAGES)


def test_the_log_warns_once_of_intels_variables_and_not_of_ours(server):
    log = server.child.log
    assert log.count("VLLM_CONTIGUOUS_PA=true VLLM_DEFRAG=1: No effect") == 1
    assert "Unknown vLLM environment variable" not in log
    assert log.count("Warm-up done") == 1
