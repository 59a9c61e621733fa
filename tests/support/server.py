"""A real `vllm serve`, and a small client for it."""

import contextlib
import json
import random
import re
import runpy
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.models import EOS, tiny
from tests.support.probe import PROBE
from tests.support.processes import Child

BASE_FLAGS = "--dtype float32 --block-size 16 --max-model-len 512 --max-num-seqs 8 --max-num-batched-tokens 128"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return value


def prompt(length, seed=0):
    return random.Random(f"{length}-{seed}").choices(range(EOS), k=length)


def together(function, items, workers=64):
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(function, items))


def run_vllm(*arguments):
    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", *arguments]
    main()


def run_api_server_module(subcommand, folder, *flags):
    sys.argv = ["api_server", "--model", folder, *flags]
    runpy.run_module("vllm.entrypoints.openai.api_server", run_name="__main__")


class Client:
    def __init__(self, port, judge=None):
        self.url, self.judge = f"http://127.0.0.1:{port}", judge
        self.http = httpx.Client(base_url=self.url, timeout=180, trust_env=False, headers={"Connection": "close"})

    def healthy(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False

    def _body(self, tokens, count, options):
        body = {"prompt": tokens, "max_tokens": count, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return {"content": json.dumps({**body, **options}), "headers": {"Content-Type": "application/json"}}

    def post(self, tokens, count, **options):
        return self.http.post("/v1/completions", **self._body(tokens, count, options))

    def complete(self, tokens, count, **options):
        response = self.post(tokens, count, **options)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]

    def tokens(self, tokens, count, **options):
        return self.complete(tokens, count, **options)["token_ids"]

    def echoed(self, tokens, count, **options):
        """The output, and the logprobs of all tokens but the first. With `return_token_ids`, 0.36.0 echoes nothing."""
        options |= {"echo": True, "return_token_ids": False, "return_tokens_as_token_ids": True}
        reports = self.complete(tokens, count, **options)["logprobs"]
        ids = [int(token.removeprefix("token_id:")) for token in reports["tokens"]]
        first, *rest = reports["token_logprobs"]
        assert (ids[: len(tokens)], first) == (tokens, None)
        return ids[len(tokens) :], rest

    def stream(self, tokens, count, leave_after=None, **options):
        """The streamed tokens. Hangs up once `leave_after` have come."""
        output = []
        with self.http.stream("POST", "/v1/completions", **self._body(tokens, count, {"stream": True, **options})) as r:
            assert r.status_code == 200, r.read()
            for line in r.iter_lines() if leave_after != 0 else ():
                if line.startswith("data: {"):
                    output += json.loads(line[6:])["choices"][0]["token_ids"]
                if leave_after and len(output) >= leave_after:
                    break
        return output

    def assert_right(self, jobs, streamed=False):
        """Sends all (prompt, count) at once, and has transformers judge the answers."""
        outputs = together(lambda job: (self.stream if streamed else self.tokens)(*job), jobs)
        for (tokens, count), output in zip(jobs, outputs, strict=True):
            self.judge.assert_greedy(tokens, output, count)
        return outputs

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == name]
        assert samples, f"no metric {name}"
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def ask_workers(self, method):
        response = self.http.post("/collective_rpc", json={"method": method})
        assert response.status_code == 200, response.text
        return response.json()["results"]

    def wait_until_idle(self):
        gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
        until(lambda: not any(map(self.metric, gauges)), 60)

    def assert_well(self):
        assert self.healthy()
        self.assert_right([(prompt(9), 4)])


class Server(Client):
    """Serves a tiny model. Later flags override BASE_FLAGS."""

    def __init__(self, device_type, flags="", model="llama", env=None, wait=True, command=run_vllm):
        """`model` is a tiny model's name, or a folder and its judge."""
        folder, judge = tiny(model) if isinstance(model, str) else model
        super().__init__(port := free_port(), judge)
        own = f"--host 127.0.0.1 --port {port} --device {device_type} --worker-extension-cls {PROBE}"
        env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_GAUDI_DEVICE": "auto", **(env or {})}
        self.child = Child(device_type, command, "serve", folder, *f"{own} {BASE_FLAGS} {flags}".split(), env=env)
        self._wait = wait

    def __enter__(self):
        try:
            if self._wait:
                until(lambda: self.healthy() or not self.child.process.is_alive())
                assert self.healthy(), self.child.failure
                self.compiled_at_ready = self.ask_workers("compiled")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, failure=True, *details):
        try:
            if not failure and self._wait and self.healthy():
                self.ask_workers("compiled")  # for the stand-in's findings
        finally:
            self.child.__exit__()

    def process_named(self, pattern):
        """The one of its processes that has this name in the log."""
        pid = int(re.search(rf"{pattern} pid=(\d+)", self.child.log)[1])
        (process,) = (process for process in self.child.family() if process.pid == pid)
        return process

    def exit_status(self, seconds=60):
        """Waits until every one of its processes has ended."""
        until(lambda: not self.child.family(), seconds)
        self.child.process.join()
        return self.child.process.exitcode

    def assert_nothing_compiled(self):
        assert self.compiled_at_ready[0]["graphs"] > 0, "an eager server never compiles"
        assert self.ask_workers("compiled") == self.compiled_at_ready
        assert self.metric("vllm_gaudi:compiles_after_warmup_total") == 0
