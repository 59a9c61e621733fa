"""100,000 random requests to servers that together have every feature, judged one by one."""

import collections

import pytest
import torch

from tests.end_to_end.soak import inputs
from tests.end_to_end.test_speech import FLAGS as SPEECH_FLAGS
from tests.plugin.adopt.test_long_rope import SWITCH, phi4_mini
from tests.support.adapters import make_adapter, mixed_adapters
from tests.support.devices import DEVICES
from tests.support.heads import head
from tests.support.models import Judge, tiny
from tests.support.pairs import Routed, nixl_server, running
from tests.support.pooling import tiny_pooler
from tests.support.quantized import RoundingJudge, quantized
from tests.support.server import Server, prompt
from tests.support.soak import Traffic, soak
from tests.support.speculation import NGRAMS, as_flag, by_model
from tests.support.speech import whisper
from tests.support.vision import tiny_vision

pytestmark = [pytest.mark.slow, pytest.mark.timeout(7200)]
HOST, CARD = DEVICES[0], DEVICES[-1]
LIMITS = "--max-model-len 500 --max-num-batched-tokens 64 --num-gpu-blocks-override 40"
AS_SERVED = {"VLLM_GAUDI_VERIFY_REPLAY": "0"}  # so a wrong replay shows as a wrong token
ROUNDS = 5


def serve(device_type, flags, model="llama", env=None):
    return Server(device_type, f"{LIMITS} {flags}", model, {**AS_SERVED, **(env or {})})


def memory_of(servers):
    """The host's is that of all their processes."""
    workers = [worker for server in servers for worker in server.ask_workers("memory_in_use")]
    host = sum(process.memory_info().rss for server in servers for process in server.child.family())
    return {
        "device": sum(worker["device"] for worker in workers),
        "host": host,
        "of workers": [worker["host"] for worker in workers],
        "requests": max(worker["requests"] for worker in workers),
    }


def soak_for_long(server, requests, traffic, client=None, others=(), between=lambda: None, preempts=True):
    """`others` are further servers that the `client` uses."""
    sent = collections.Counter()
    memory = []
    for seed in range(1, ROUNDS + 1):
        between()
        sent += soak(client or server, requests // ROUNDS, seed, traffic)
        memory.append(memory_of([server, *others]))
    preempted = server.metric("vllm:num_preemptions_total")
    print(f"\n{dict(sent)}, {preempted:.0f} preemptions; after each round: {memory}")
    assert preempted > 0 or not preempts
    assert memory[-1]["requests"] <= 1  # the last one is released with the next step
    assert memory[-1]["device"] <= memory[0]["device"] + 2**16
    assert memory[-1]["host"] <= memory[0]["host"] * 1.02
    for first, last in zip(memory[0]["of workers"], memory[-1]["of workers"], strict=True):
        assert last <= first * 1.02
    for each in (server, *others):
        each.assert_nothing_compiled()


def with_adapters(judge, made):
    """Gives the flags of a server that has these adapters too, and the judge of each model name."""
    modules = " ".join(f"a{number}={path}" for number, (path, _) in enumerate(made))
    judges = {None: judge, **{f"a{number}": adapted for number, (_, adapted) in enumerate(made)}}
    return f"--enable-lora --max-loras 2 --max-lora-rank 8 --lora-modules {modules}", judges


def with_embeddings(judges):
    return Traffic(judges, other_inputs=[inputs.prompt_embeddings], other_share=0.2)


def assert_drafts_were_kept(server):
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


def test_adapters_and_prompt_embeddings_on_the_cpu():
    _, judge = tiny("llama")
    flags, judges = with_adapters(judge, mixed_adapters(judge))
    with serve(HOST, f"--enable-prompt-embeds {flags}") as server:
        soak_for_long(server, 12000, with_embeddings(judges))


def test_a_pool_read_in_place_with_sleep():
    with serve(CARD, "--enable-sleep-mode", env={"VLLM_CONTIGUOUS_PA": "true", "VLLM_DEFRAG": "1"}) as server:
        levels = iter([1, 2, 1, 2, 1])

        def sleep_and_wake():
            server.assert_nothing_compiled()
            server.http.post(f"/sleep?level={next(levels)}").raise_for_status()
            server.http.post("/wake_up").raise_for_status()
            server.compiled_at_ready = server.ask_workers("compiled")  # the copies of weights that are read again

        soak_for_long(server, 10000, Traffic({None: server.judge}), between=sleep_and_wake)


def test_offloading_with_drafts():
    with serve(CARD, f"{as_flag(NGRAMS)} --kv-offloading-size 0.002") as server:
        soak_for_long(server, 5000, Traffic({None: server.judge}))
        assert server.metric("vllm:external_prefix_cache_hits_total") > 0


def test_windows_with_4_bit_weights():
    folder, twin = quantized("gemma3", "gptq")
    with serve(CARD, "", (folder, twin)) as server:
        soak_for_long(server, 5000, Traffic({None: twin}))


def test_a_hybrid_model_with_images_and_video():
    folder, judge = tiny_vision("qwen3_5")
    traffic = Traffic({None: Judge(judge.model)}, 0, [inputs.images(judge), inputs.videos(judge)], 0.3)
    with serve(CARD, "", (folder, judge)) as server:
        soak_for_long(server, 4000, traffic)


def test_audio_and_images_with_offloading_in_a_cache_that_layers_share():
    folder, judge = tiny_vision("gemma4_e4b")
    traffic = Traffic({}, 0, [inputs.images(judge), inputs.sounds(judge)], 1)
    with serve(CARD, "--kv-offloading-size 0.01", (folder, judge)) as server:
        soak_for_long(server, 1000, traffic)
        assert server.metric("vllm:external_prefix_cache_hits_total") > 0


def test_a_hybrid_model_with_drafts_and_adapters_on_its_experts_and_head():
    model = _, judge = tiny("qwen3_next")
    made = [make_adapter(judge, targets="all-linear"), make_adapter(judge, targets=("embed_tokens", "lm_head"))]
    flags, judges = with_adapters(judge, made)
    with serve(CARD, f"{as_flag(NGRAMS)} {flags}", model, {"VLLM_GAUDI_SNAPSHOT_SHARE": "0.01"}) as server:
        soak_for_long(server, 2000, Traffic(judges))
        assert_drafts_were_kept(server)
        assert server.metric("vllm:prefix_cache_hits_total") > 0


def test_sparse_attention_with_mtp():
    own = head("sparse")
    with serve(CARD, as_flag(own.asked), (own.folder, own.judge)) as server:
        soak_for_long(server, 2000, Traffic({None: own.judge}))


def test_fp8_weights_and_cache_with_drafts_and_adapters():
    """A token may be below the twin's best by what rounding to FP8 can take from one logit and add to another."""
    folder, twin = quantized("llama", "fp8-dynamic")
    tie = 2 * float((RoundingJudge(twin).logits(prompt(400)) - twin.logits(prompt(400))).abs().max())
    print(f"\nLogits within {tie:.3f} are a tie.")
    flags, judges = with_adapters(twin, mixed_adapters(twin))
    with serve(CARD, f"{as_flag(NGRAMS)} --kv-cache-dtype fp8 {flags}", (folder, twin)) as server:
        soak_for_long(server, 3000, Traffic(judges, fp8_tie=tie))
        assert_drafts_were_kept(server)


class ByEachTable(Judge):
    """transformers takes LongRoPE's table by the length of its pass."""

    def logits(self, tokens):
        return torch.cat((super().logits(tokens[:SWITCH]), super().logits(tokens)[SWITCH:]))


def test_long_rope_with_a_draft_model():
    folder, judge = phi4_mini()
    with serve(CARD, f"{as_flag(by_model(folder))} --async-scheduling", (folder, judge)) as server:
        soak_for_long(server, 3000, Traffic({None: ByEachTable(judge.model)}))
        assert_drafts_were_kept(server)


def test_eagle_with_tensor_parallel():
    own = head("eagle3")
    with serve(HOST, f"{as_flag(own.asked)} -tp 2", (own.folder, own.judge)) as server:
        soak_for_long(server, 2000, Traffic({None: own.judge}))


def test_a_pipeline_with_prompt_embeddings():
    with serve(CARD, "-pp 2 --enable-prompt-embeds") as server:
        soak_for_long(server, 3000, with_embeddings({None: server.judge}))


def test_replicas_that_share_the_experts_of_a_model_with_a_latent():
    with serve(CARD, "-dp 2 --api-server-count 1 --enable-expert-parallel", "deepseek_v2") as server:
        soak_for_long(server, 1500, Traffic({None: server.judge}))


def test_prefill_and_decode_apart_with_adapters():
    _, judge = tiny("llama")
    flags, judges = with_adapters(judge, mixed_adapters(judge))
    pair = (nixl_server(each, f"{LIMITS} {flags}", env=AS_SERVED, kv_lease_duration=6) for each in (HOST, CARD))
    with running(*pair) as (prefill, decode):
        soak_for_long(decode, 3000, Traffic(judges), Routed(prefill, decode), [prefill])
        assert decode.metric("vllm:external_prefix_cache_hits_total") > 0


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("bert", '--max-num-batched-tokens 192 --pooler-config {"seq_pooling_type":"MEAN"}'),
        ("qwen3", "--num-gpu-blocks-override 20"),
    ],
    ids=["an encoder", "in chunks and with a prefix cache"],
)
def test_pooling(name, flags):
    with serve(CARD, f"--runner pooling --max-model-len 128 {flags}", tiny_pooler(name)) as server:
        soak_for_long(server, 21650, Traffic({}, 0, [inputs.texts_to_embed], 1), preempts=False)


def test_speech():
    with Server(HOST, SPEECH_FLAGS, whisper(), AS_SERVED) as server:
        soak_for_long(server, 200, Traffic({}, 0, [inputs.files_to_transcribe], 1), preempts=False)
