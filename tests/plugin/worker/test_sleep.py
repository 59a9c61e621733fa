"""Sleep, waking and other weights. Transformers judges each answer by the weights that should be in use."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from tests.support.adapters import make_adapter
from tests.support.devices import DEVICES, needs_standin
from tests.support.families import flags_of
from tests.support.heads import head
from tests.support.models import Judge, tiny
from tests.support.offline import EAGER, PROMPTS, assert_answers, generate, open_llm
from tests.support.processes import isolated
from tests.support.quantized import assert_like_twin, quantized, rewritten
from tests.support.server import Server, prompt, until

slow = pytest.mark.slow
SOME = PROMPTS[3:6]


def retrained(name):
    """Every matrix differs from that of `tiny(name)`."""
    return tiny(name, initializer_range=0.07)


def through_sleep_and_reload(folder, other, adapter=None, **options):
    """The answers after each change, with whether they should be those of the other weights."""
    from vllm.lora.request import LoRARequest

    llm = open_llm(folder, enable_sleep_mode=True, **options)
    adapter = adapter and LoRARequest("adapter", 1, adapter)
    answers = []

    def ask(is_other):
        answers.append((is_other, generate(llm, SOME, adapter, logprobs=0)))

    ask(False)
    at_ready = llm.collective_rpc("compiled")
    llm.sleep(1)
    llm.wake_up()
    ask(False)
    assert options.get("enforce_eager") or llm.collective_rpc("compiled") == at_ready

    llm.collective_rpc("reload_weights", kwargs={"weights_path": other})  # the prompts are in the prefix cache
    ask(True)
    llm.sleep(2)
    llm.wake_up()
    ask(True)
    llm.sleep(2)
    llm.wake_up(["weights"])
    llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    llm.wake_up(["kv_cache"])
    at_ready = llm.collective_rpc("compiled")
    ask(False)
    assert options.get("enforce_eager") or llm.collective_rpc("compiled") == at_ready
    llm.llm_engine.engine_core.shutdown()
    return answers


def check(device_type, model, other, *others, assert_like=assert_answers, **options):
    for is_other, answers in isolated(device_type, through_sleep_and_reload, model[0], other[0], *others, **options):
        assert_like((other if is_other else model)[1], answers)


def test_a_compiled_hybrid_with_experts():
    check(DEVICES[-1], tiny("qwen3_next"), retrained("qwen3_next"))


@slow
def test_the_cpus_16_bit_copies_follow():
    def in_16_bits(folder, judge):
        model = copy.deepcopy(judge.model)
        for weight in model.parameters():
            weight.data = weight.data.bfloat16().float()
        folder = rewritten(
            folder, lambda tensors: tensors.update({key: each.bfloat16() for key, each in tensors.items()})
        )
        return folder, Judge(model)

    check(DEVICES[0], in_16_bits(*tiny("mixtral")), in_16_bits(*retrained("mixtral")))


@slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"tensor_parallel_size": 2}),
        ("llama", {"pipeline_parallel_size": 2}),
        ("gemma4_e4b", {}),
        ("gpt_oss", {}),
        ("glm5", {}),
        ("granite4", {}),
        ("qwen3_5", {}),
    ],
)
def test_other_models_and_layouts(name, options):
    check(DEVICES[-1], tiny(name), retrained(name), **flags_of(name), **options, **EAGER)


@slow
def test_beside_an_adapter_that_has_widened_the_latent():
    models = [tiny("deepseek_v2"), retrained("deepseek_v2")]
    made = [make_adapter(judge, targets=("kv_b_proj", "o_proj")) for _, judge in models]  # the same A and B
    adapted = [(folder, judge) for (folder, _), (_, judge) in zip(models, made, strict=True)]
    check(DEVICES[-1], *adapted, made[0][0], enable_lora=True, **EAGER)


@slow
@pytest.mark.parametrize("scheme", ["awq", "fp8-block"])
def test_packed_weights(scheme):
    def assert_like(judge, answers):
        assert_like_twin(judge, answers, scheme, rounds_inputs=DEVICES[-1] == "hpu")

    check(DEVICES[-1], *[quantized("mixtral", scheme)] * 2, assert_like=assert_like, **EAGER)


@slow
def test_beside_an_mtp_head():
    own = head("qwen3_next")
    check(DEVICES[-1], *[(own.folder, own.judge)] * 2, speculative_config=own.asked, **EAGER)


def bytes_awake_and_asleep(folder):
    from unittest import mock

    llm = open_llm(folder, enable_sleep_mode=True, enforce_eager=True, kv_cache_memory_bytes=4 << 20)
    held = sum(weight.nbytes for weight in load_file(f"{folder}/model.safetensors").values()) + (4 << 20)
    awake = torch.hpu.memory_allocated()
    with mock.patch("vllm_gaudi.device.cpu.Cpu.memory", return_value=(1 << 10, 1 << 30)):
        with pytest.raises(ValueError, match="Sleep at level 2"):
            llm.sleep(1)
        answers = generate(llm, SOME, logprobs=0)
    shares = []
    for level in (1, 2):
        llm.sleep(level)
        shares.append((awake - torch.hpu.memory_allocated()) / held)
        llm.wake_up()
        assert torch.hpu.memory_allocated() == pytest.approx(awake, rel=0.01)
    return shares, answers


@needs_standin
def test_sleep_frees_the_weights_and_the_cache_unless_the_host_lacks_room():
    folder, judge = tiny("mixtral")
    shares, answers = isolated("hpu", bytes_awake_and_asleep, folder, env=EAGER["env"])
    assert min(shares) > 0.95
    assert_answers(judge, answers)


def with_tensors_from_a_trainer(folder, other):
    llm = open_llm(folder, enable_sleep_mode=True, load_format="dummy", enforce_eager=True)
    tensors = list(load_file(f"{other}/model.safetensors").items())
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(tensors)})
    answers = generate(llm, SOME, logprobs=0)
    with pytest.raises(ValueError, match=r"model\.norm\.weight"):
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors[:-2]})
    answers += generate(llm, SOME, logprobs=0)
    llm.sleep(2)
    with pytest.raises(RuntimeError, match="Call reload_weights first"):
        llm.wake_up()
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors})
    llm.wake_up()
    return answers + generate(llm, SOME, logprobs=0)


def test_weights_that_come_as_tensors():
    other, judge = retrained("llama")
    assert_answers(judge, isolated(DEVICES[0], with_tensors_from_a_trainer, tiny("llama")[0], other, env=EAGER["env"]))


@slow
def test_a_server_on_two_ranks_survives_bad_weights_and_a_reload_under_load():
    def reload(folder):
        return server.http.post(
            "/collective_rpc", json={"method": "reload_weights", "kwargs": {"weights_path": folder}}
        )

    with Server(DEVICES[-1], "--tensor-parallel-size 2 --enforce-eager", env=EAGER["env"]) as server:
        assert server.http.post("/sleep").status_code >= 400
        for bad in ("/no/such/folder", tiny("llama", intermediate_size=32)[0], tiny("mixtral")[0]):
            assert reload(bad).status_code >= 400
            server.assert_right([(prompt(40), 5)])
        with ThreadPoolExecutor(1) as pool:
            output = pool.submit(server.tokens, prompt(5), 200)
            until(lambda: server.metric("vllm:num_requests_running"))
            reload(tiny("llama")[0]).raise_for_status()
            assert not output.done()
        server.judge.assert_greedy(prompt(5), output.result(), 200)
