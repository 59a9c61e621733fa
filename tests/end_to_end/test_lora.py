"""Adapters that come and go on one compiled server, which has two slots. It also serves thinking budgets."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import thinking
from tests.support.adapters import make_adapter, mixed_adapters
from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.server import Server, prompt, together, until

pytestmark = pytest.mark.xdist_group("lora")
FLAGS = "--enable-lora --max-loras 2 --max-lora-rank 8 --num-gpu-blocks-override 40 --enable-prompt-tokens-details"


@pytest.fixture(scope="module")
def adapters():
    return mixed_adapters(tiny("llama")[1])


@pytest.fixture(scope="module")
def lora_server(adapters):
    modules = " ".join(f"a{number}={folder}" for number, (folder, _) in enumerate(adapters))
    flags = f"{FLAGS} --max-num-batched-tokens 64 {thinking.FLAG} --lora-modules {modules}"
    with Server(DEVICES[-1], flags, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}) as server:
        yield server


@pytest.fixture
def server(lora_server):
    yield lora_server
    lora_server.assert_well()
    lora_server.assert_nothing_compiled()


def load(server, name, folder, **options):
    return server.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(folder), **options})


def unload(server, name):
    server.http.post("/v1/unload_lora_adapter", json={"lora_name": name}).raise_for_status()


def cached_tokens(server, name, judge, tokens):
    answer = server.post(tokens, 8, model=name).json()
    judge.assert_greedy(tokens, answer["choices"][0]["token_ids"], 8)
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_more_adapters_than_slots_beside_base_requests_under_preemption(server, adapters):
    judges = {None: server.judge} | {f"a{number}": judge for number, (_, judge) in enumerate(adapters)}
    jobs = [(prompt(length), name) for length in (3, 70, 100, 130) for name in judges]
    answers = together(lambda job: server.echoed(job[0], 40, model=job[1], logprobs=0), jobs)
    for (tokens, name), (output, logprobs) in zip(jobs, answers, strict=True):
        judges[name].assert_greedy(tokens, output, 40)
        assert logprobs == pytest.approx(judges[name].logprobs(tokens, output), abs=1e-3)
    assert len({tuple(output) for output, _ in answers}) == len(jobs)
    assert server.metric("vllm:num_preemptions_total") > 0


def test_a_name_that_is_loaded_again_reads_none_of_its_former_blocks(server, adapters, tmp_path):
    tokens = prompt(70, "reload")
    assert cached_tokens(server, None, server.judge, tokens) == 0
    for number, (folder, judge) in enumerate(adapters[:3]):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
        if number == 1:
            unload(server, "again")
            assert server.post(tokens, 1, model="again").status_code == 404
        load(server, "again", tmp_path, load_inplace=number == 2).raise_for_status()
        assert [cached_tokens(server, "again", judge, tokens) for _ in range(2)] == [0, 64]


def test_a_running_request_keeps_its_weights_and_then_lets_them_go(server):
    (first, judge), (second, _) = (make_adapter(server.judge, seed=seed) for seed in (7, 8))
    (held,) = server.ask_workers("adapters_held")
    load(server, "brief", first).raise_for_status()
    with ThreadPoolExecutor(1) as pool:
        output = pool.submit(server.tokens, prompt(5), 480, model="brief")
        until(lambda: server.metric("vllm:num_requests_running"))
        load(server, "brief", second, load_inplace=True).raise_for_status()
        unload(server, "brief")
        server.http.post("/reset_prefix_cache", params={"reset_running_requests": "true"}).raise_for_status()
        assert not output.done()
    judge.assert_greedy(prompt(5), output.result(), 480)

    def is_let_go():
        load(server, "brief", second).raise_for_status()
        unload(server, "brief")
        return server.ask_workers("adapters_held") == [held]

    until(is_let_go, 20)


def test_a_beam_search_keeps_its_weights(server, adapters, tmp_path):
    def search():
        return server.post(prompt(5), 60, model="beams", use_beam_search=True, n=2).raise_for_status().json()["choices"]

    load(server, "beams", shutil.copytree(adapters[0][0], tmp_path / "first")).raise_for_status()
    shutil.rmtree(tmp_path / "first")
    expected = search()
    before = server.metric("vllm:request_success_total")
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(search)
        until(lambda: server.metric("vllm:request_success_total") > before)
        load(server, "beams", adapters[1][0], load_inplace=True).raise_for_status()
        assert not found.done()
    assert found.result() == expected
    adapters[1][1].assert_greedy(prompt(9), server.tokens(prompt(9), 8, model="beams"), 8)


def test_a_name_is_neither_the_base_models_nor_more_than_a_line(server, adapters):
    base = server.http.get("/v1/models").json()["data"][0]["id"]
    for name, words in ((base, "base model's name"), ("a\nERROR forged", "no line break")):
        response = load(server, name, adapters[0][0])
        assert (response.status_code, words in response.text) == (400, True)
    assert "forged" not in server.child.log


def test_requests_are_served_while_an_adapter_is_slow_to_come(server, adapters, tmp_path):
    folder, judge = adapters[1]
    config = shutil.copytree(folder, tmp_path / "slow") / "adapter_config.json"
    text = config.read_text()
    config.unlink()
    os.mkfifo(config)
    with ThreadPoolExecutor(2) as pool:
        loading = pool.submit(load, server, "slow", config.parent)
        with config.open("w") as pipe:  # which returns once the worker has begun to read
            pool.submit(server.assert_well).result(timeout=60)
            pipe.write(text)
        loading.result().raise_for_status()
    judge.assert_greedy(prompt(9), server.tokens(prompt(9), 8, model="slow"), 8)


def changed(config=None, tensors=None):
    def make(folder):
        shutil.copytree(mixed_adapters(tiny("llama")[1])[0][0], folder, dirs_exist_ok=True)
        file = folder / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | (config or {})))
        if tensors:
            file = folder / "adapter_model.safetensors"
            save_file({name: each.clone() for name, each in tensors(load_file(file)).items()}, file)
        return folder

    return make


def cut_short(folder):
    file = changed()(folder) / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    return folder


def made(model="llama", changes=None, **options):
    return lambda _: make_adapter(tiny(model, **(changes or {}))[1], **options)[0]


BAD = {
    "empty folder": (Path, "adapter_config.json cannot be read"),
    "no folder": (lambda folder: folder / "missing", "adapter_config.json cannot be read"),
    "cut short": (cut_short, "adapter_model.safetensors cannot be read"),
    "half": (changed(tensors=lambda all: dict(list(all.items())[1:])), "only one of lora_A and lora_B"),
    "NaN": (changed(tensors=lambda all: {name: each * torch.nan for name, each in all.items()}), "not finite"),
    "renamed": (changed(tensors=lambda all: {f"x.{name}": each for name, each in all.items()}), "this model lacks"),
    "rank": (made(rank=9), "rank 9, and --max-lora-rank is 8"),
    "narrower": (made(changes={"hidden_size": 64}), "for another model"),
    "deeper": (made(changes={"num_hidden_layers": 4}), "layers.2"),
    "shallower": (made(changes={"num_hidden_layers": 1}), "for another model"),
    "shallower, by a regex": (made(changes={"num_hidden_layers": 1}, targets=r".*\.q_proj"), "for another model"),
    "DoRA": (made(use_dora=True), "DoRA"),
    "experts": (made("qwen3_moe", targets=("q_proj",), target_parameters=["mlp.experts.down_proj"]), "experts"),
    "more tokens": (made(changes={"vocab_size": 320}, targets=("embed_tokens",)), "for another model"),
    "whole head": (made(modules_to_save=["lm_head"]), "VLLM_GAUDI_TRAINED_TABLES=1"),
    "whole norms": (made(modules_to_save=["norm"]), "norm.weight is no low-rank matrix"),
    "PiSSA": (changed({"init_lora_weights": "pissa_niter_4"}), "pissa"),
    "Astra": (changed({"init_lora_weights": "astra"}), "astra"),
    "another type": (changed({"peft_type": "IA3"}), "IA3"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_adapter_gets_a_400_that_says_why(server, tmp_path, name):
    make, named = BAD[name]
    response = load(server, "bad", make(tmp_path))
    assert (response.status_code, named in response.text) == (400, True), response.text
    assert server.post(prompt(5), 1, model="bad").status_code == 404


def test_a_failed_reload_leaves_the_former_weights(server, adapters, tmp_path):
    assert load(server, "a1", tmp_path, load_inplace=True).status_code == 400
    adapters[1][1].assert_greedy(prompt(9), server.tokens(prompt(9), 8, model="a1"), 8)


def test_an_adapter_that_overflows_harms_no_other_request(server, adapters, tmp_path):
    huge = changed(tensors=lambda all: {name: each * 1e37 for name, each in all.items()})
    load(server, "huge", huge(tmp_path)).raise_for_status()
    judges = {"huge": None, "a0": adapters[0][1], None: server.judge}
    outputs = together(lambda name: server.tokens(prompt(9), 60, model=name), judges)
    for judge, output in list(zip(judges.values(), outputs, strict=True))[1:]:
        judge.assert_greedy(prompt(9), output, 60)


def test_thinking_budgets(server):
    tokens = prompt(9) + thinking.START + prompt(2)
    budgets = [0, 2, 3, 11, 1000]
    outputs = together(lambda budget: server.tokens(tokens, 20, thinking_token_budget=budget), budgets)
    for budget, output in zip(budgets, outputs, strict=True):
        server.judge.assert_greedy(tokens, output, 20, partial(thinking.within_budget, tokens, budget))
    assert outputs[3][9:11] == thinking.END
    assert outputs[4] == server.tokens(tokens, 20) != outputs[3]


@pytest.mark.slow
def test_every_replica_must_have_read_an_adapter(adapters):
    flags = "--data-parallel-size 2 --api-server-count 1 --enforce-eager --enable-lora"
    env = {"VLLM_SKIP_WARMUP": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with Server(DEVICES[0], flags, env=env) as server:
        folder, judge = adapters[0]
        load(server, "a", folder).raise_for_status()
        for output in together(lambda _: server.tokens(prompt(9), 8, model="a"), range(8)):
            judge.assert_greedy(prompt(9), output, 8)
        server.ask_workers("hide_adapters_from_later_replicas")
        assert load(server, "b", adapters[1][0]).status_code == 400


def test_a_bad_adapter_at_start_up_ends_the_server(tmp_path):
    flags = f"--enforce-eager --enable-lora --lora-modules bad={tmp_path}"
    with Server(DEVICES[0], flags, env={"VLLM_SKIP_WARMUP": "1"}, wait=False) as server:
        server.child.process.join(200)
        assert server.child.process.exitcode == 1
        assert "The LoRA adapter 'bad' cannot be used" in server.child.log
