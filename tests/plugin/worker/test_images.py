"""Models with images through the offline engine, against transformers."""

import itertools
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support.adapters import make_adapter
from tests.support.devices import DEVICES, needs_0_36, needs_standin
from tests.support.heads import head
from tests.support.models import tiny
from tests.support.offline import EAGER, only_start, open_llm, worker_of
from tests.support.pooling import open_pooler
from tests.support.processes import Child, isolated
from tests.support.quantized import rewritten
from tests.support.speculation import NGRAMS, by_model
from tests.support.vision import LIMITS, VISION, VisionJudge, ask, picture, tiny_vision
from vllm_gaudi.features.images.placing import ImagePlacer
from vllm_gaudi.plugin.compat import ON_0_26
from vllm_gaudi.plugin.towers.pooled import PooledTower

SQUARE, OTHER_SQUARE, WIDE, TALL = picture(64, 64), picture(64, 64, seed=1), picture(120, 40), picture(70, 130)
PROMPTS = [
    ("what is this", SQUARE),
    ("only text, beside the others",),
    ("what is this", OTHER_SQUARE),
    ("a long start, so that a chunk would end within the image: " + "ab" * 4, TALL, "and text after it"),
    (WIDE, "twice", WIDE, "and another", SQUARE),
    ("what is this", SQUARE, "with a shared start"),
]
MEAN = {"runner": "pooling", "pooler_config": {"seq_pooling_type": "MEAN"}, "max_num_batched_tokens": 512}
PADDED = {"env": {"VLLM_FULL_WARMUP": "1"}}
slow = pytest.mark.slow


def ask_under_pressure(folder, prompts, adapter=None, **options):
    """All at once, twice, while the running requests are preempted three times."""
    from vllm.lora.request import LoRARequest

    llm = open_llm(folder, **{**LIMITS, **options})
    adapter = adapter and LoRARequest("adapter", 1, adapter)
    at_ready = llm.collective_rpc("compiled")
    engine = llm.llm_engine
    step = engine.step
    steps = itertools.count()

    def step_or_preempt():
        if next(steps) in (2, 9, 20):
            assert engine.reset_prefix_cache(reset_running_requests=True)
        return step()

    engine.step = step_or_preempt
    answers = ask(llm, prompts, adapter) + ask(llm, prompts, adapter)
    compiled = llm.collective_rpc("compiled") != at_ready
    if not options.get("enforce_eager") and engine.model_config.uses_mrope:
        assert min(llm.collective_rpc("regions")[0]["replayed"]) > 0
    engine.engine_core.shutdown()
    return answers, compiled


def assert_served(device_type, name, changes=(), **options):
    folder, judge = tiny_vision(name, **dict(changes))
    answers, compiled = isolated(device_type, ask_under_pressure, folder, list(map(judge.prompt, PROMPTS)), **options)
    judge.assert_answers(2 * PROMPTS, answers)
    assert answers[0][2] != pytest.approx(answers[2][2], abs=0.02), "the model does not tell its images apart"
    return compiled


@pytest.mark.parametrize("name", [name if name == "qwen3_vl" else pytest.param(name, marks=slow) for name in VISION])
def test_compiled(device_type, name):
    assert not assert_served(device_type, name)


@pytest.mark.parametrize("name", ["smolvlm", "gemma3", "gemma4", "gemma4_e4b", "llama4", "qwen2_5_vl", "qwen3_5"])
@pytest.mark.cpu_too("gemma3", "qwen2_5_vl")
def test_eagerly(device_type, name):
    assert_served(device_type, name, **EAGER)


@slow
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_two_ranks(device_type, name):
    assert_served(device_type, name, tensor_parallel_size=2, **EAGER)


@slow
@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl"])
def test_with_ngram_drafts(device_type, name):
    assert_served(device_type, name, speculative_config=NGRAMS, **EAGER)


@slow
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_with_a_draft_model(name):
    vocabulary = tiny_vision(name)[1].model.config.text_config.vocab_size
    asked = by_model(tiny("qwen3", vocab_size=vocabulary)[0])
    assert_served(DEVICES[-1], name, speculative_config=asked, async_scheduling=True, **EAGER)


def test_with_an_mtp_head():
    folder, judge = tiny_vision("qwen3_5")
    prompts = list(map(judge.prompt, PROMPTS))
    asked = head("qwen3_5").asked
    answers, _ = isolated(DEVICES[0], ask_under_pressure, with_mtp(folder), prompts, speculative_config=asked, **EAGER)
    judge.assert_answers(2 * PROMPTS, answers)


def with_mtp(folder):
    """Its head was made for another model of the same sizes."""
    saved = load_file(Path(head("qwen3_5").folder, "model.safetensors"))
    text = {**json.loads(Path(folder, "config.json").read_text())["text_config"], "mtp_num_hidden_layers": 1}
    own = {name: each for name, each in saved.items() if name.startswith("mtp.")}
    return rewritten(folder, lambda tensors: tensors.update(own), text_config=text)


@slow
@pytest.mark.parametrize(("name", "options"), [("qwen2_5_vl", EAGER), ("qwen3_vl", {})])
def test_in_a_pipeline(name, options):
    compiled = assert_served(DEVICES[-1], name, {"num_hidden_layers": 4}, pipeline_parallel_size=2, **options)
    assert options or not compiled


@slow
def test_a_pipeline_is_refused_where_an_image_is_seen_both_ways():
    with Child(DEVICES[0], only_start, open_llm, tiny_vision("gemma3")[0], pipeline_parallel_size=2, **EAGER) as child:
        child.assert_refused("attention both ways within an image")


@slow
def test_with_an_adapter_of_the_language_model():
    folder, judge = tiny_vision("qwen3_vl")
    path, adapted = make_adapter(judge, targets=("q_proj", "v_proj"))
    prompts = list(map(judge.prompt, PROMPTS))
    answers, _ = isolated(DEVICES[-1], ask_under_pressure, folder, prompts, path, enable_lora=True, **EAGER)
    VisionJudge(adapted.model, judge.processor).assert_answers(2 * PROMPTS, answers)


@pytest.mark.parametrize(
    "sizing", [{"do_image_splitting": False}, pytest.param({"size": {"longest_edge": 32}}, marks=slow)]
)
def test_images_that_are_not_cut_into_tiles(sizing):
    folder, judge = tiny_vision("smolvlm")
    prompts = list(map(judge.prompt, PROMPTS))
    answers, _ = isolated(DEVICES[-1], ask_under_pressure, folder, prompts, mm_processor_kwargs=sizing, **EAGER)
    VisionJudge(judge.model, judge.processor, **sizing).assert_answers(2 * PROMPTS, answers)


def errors_of(name, asked=PROMPTS, **options):
    """How far our logprobs are from those of transformers in float32, and how far its own are in bfloat16."""
    folder, judge = tiny_vision(name)
    prompts = list(map(judge.prompt, asked))
    answers, _ = isolated(DEVICES[-1], ask_under_pressure, folder, prompts, dtype="bfloat16", **options, **EAGER)
    ours = []
    theirs = []
    for parts, (tokens, output, logprobs) in zip(asked, answers, strict=False):
        exact, rounded = (
            np.array(each.logprobs(tokens, output)[len(tokens) - 1 :])
            for each in (judge.seeing(parts), judge.seeing(parts).in_dtype("bfloat16"))
        )
        ours += list(abs(logprobs - exact))
        theirs += list(abs(rounded - exact))
    return np.mean(ours), np.mean(theirs)


@pytest.mark.parametrize("name", ["qwen2_5_vl", pytest.param("gemma3", marks=slow)])
def test_bfloat16_rounds_like_transformers(name):
    ours, theirs = errors_of(name)
    assert ours < 2 * theirs


@slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "smolvlm"])
def test_fp8_weights(name):
    """FP8 has 4 bits fewer than bfloat16."""
    ours, theirs = errors_of(name, quantization="fp8")
    assert theirs < ours < 2**4 * theirs


def stream_of_images(folder, prompts):
    """The answers, and the most images that the pool held."""
    llm = open_llm(folder, **LIMITS, enforce_eager=True)
    (pool,) = (part.pool for part in worker_of(llm).runner.parts if isinstance(part, ImagePlacer))
    answers = ask(llm, prompts)
    held = len(pool.slots_by_key)
    llm.llm_engine.reset_encoder_cache()
    assert not pool.slots_by_key
    assert llm.reset_prefix_cache()
    return answers + ask(llm, prompts[-2:]), held


def test_more_images_than_the_pool_holds():
    folder, judge = tiny_vision("qwen2_5_vl")
    sizes = np.random.default_rng(0).integers(16, 110, (10, 2)).tolist()
    prompts = [("the same text", picture(*size)) for size in sizes + sizes[:3]]
    answers, held = isolated(DEVICES[-1], stream_of_images, folder, list(map(judge.prompt, prompts)), env=EAGER["env"])
    assert 0 < held < len(sizes)
    judge.assert_answers(prompts + prompts[-2:], answers)


def cache_blocks(folder, **options):
    llm = open_llm(folder, **LIMITS, enforce_eager=True, **options)
    return llm.llm_engine.vllm_config.cache_config.num_gpu_blocks


@slow
@needs_standin
def test_larger_images_leave_less_memory_for_the_cache():
    folder, _ = tiny_vision("qwen2_5_vl")
    env = {**EAGER["env"], "STANDIN_MEMORY_GIB": "0.25"}
    small, large = (
        isolated("hpu", cache_blocks, folder, env=env, mm_processor_kwargs={"max_pixels": 64 * tokens})
        for tokens in (100, 500)
    )
    assert large < small


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gemma3", {"max_num_batched_tokens": 32}, "Raise --max-num-batched-tokens from 32 to 36"),
        ("gemma4", {"limit_mm_per_prompt": {"video": 1}}, "video input"),
        pytest.param("gemma4", {"model_impl": "transformers"}, "only some layers see both ways", marks=slow),
        pytest.param("qwen3_vl", MEAN, "the mean is pooled", marks=slow),
        pytest.param("gemma3", {"long_prefill_token_threshold": 20}, "threshold from 20 to 36", marks=slow),
    ],
)
def test_refused_at_start_up(name, options, message):
    opener = open_pooler if "runner" in options else open_llm
    with Child(DEVICES[-1], only_start, opener, tiny_vision(name)[0], **{**LIMITS, **options}) as child:
        child.assert_refused(message)


def open_without_padding(folder, **options):
    with mock.patch.object(PooledTower, "fits", return_value=False):
        open_llm(folder, **options)


@slow
@needs_standin
def test_a_tower_that_cannot_be_padded_says_so():
    folder = tiny_vision("gemma4")[0]
    with Child("hpu", open_without_padding, folder, **LIMITS, env={"VLLM_FULL_WARMUP": "1"}) as child:
        child.assert_refused("cannot be padded")


def open_with_a_complex_table(folder, when, **options):
    """The tower is of a kind that we do not know, and makes its table as it is built, or as it first runs."""
    from vllm.model_executor.models.pixtral import precompute_freqs_cis_2d
    from vllm.model_executor.models.siglip import SiglipVisionModel

    build = SiglipVisionModel.__init__
    forward = SiglipVisionModel.forward

    def build_with_table(tower, *arguments, **others):
        build(tower, *arguments, **others)
        tower.register_buffer("table", torch.ones(2, dtype=torch.complex64), persistent=False)

    def make_table_and_forward(tower, pixels, **others):
        precompute_freqs_cis_2d(8, 2, 2, 1e4).to(pixels.device)
        return forward(tower, pixels, **others)

    if when == "built":
        SiglipVisionModel.__init__ = build_with_table
    else:
        SiglipVisionModel.forward = make_table_and_forward
    open_llm(folder, **options)


@pytest.mark.skipif("hpu" not in DEVICES, reason="the CPU has complex numbers")
@pytest.mark.parametrize("when", ["run", pytest.param("built", marks=slow)])
def test_a_tower_that_turns_to_complex_numbers_is_refused(when):
    with Child("hpu", open_with_a_complex_table, tiny_vision("gemma3")[0], when, **LIMITS, **EAGER) as child:
        child.assert_refused("a tower that computes with complex numbers, on a card")


@pytest.mark.parametrize(
    ("name", "options"),
    [("smolvlm", EAGER), *(pytest.param(name, PADDED, marks=slow) for name in ("smolvlm", "gemma3", "llava"))],
)
def test_in_transformers_code(name, options):
    falls_back = ON_0_26 and name == "smolvlm"  # that transformers has an op which a card leaves to the CPU
    compiled = assert_served(DEVICES[0 if falls_back else -1], name, model_impl="transformers", **options)
    assert options is EAGER or not compiled


@slow
@needs_0_36
def test_deepseek_ocr_in_transformers_code():
    assert_served(DEVICES[0], "deepseek_ocr2", max_model_len=1536, **EAGER)


@slow
@needs_0_36
def test_each_image_of_deepseek_ocr_gets_its_own_crops():
    """A page is cut into two crops. With a small image beside it, there are as many crops as images."""
    folder, judge = tiny_vision("deepseek_ocr2")
    prompts = [("a page", picture(800, 400)), (SQUARE, "beside", picture(400, 800)), ("alone", SQUARE), ("text",)]
    options = {"max_model_len": 1536, **EAGER}
    answers, _ = isolated(DEVICES[-1], ask_under_pressure, folder, list(map(judge.prompt, prompts)), **options)
    judge.assert_answers(2 * prompts, answers)


@needs_0_36
def test_a_model_whose_own_code_does_more_with_an_image_is_refused():
    with Child(DEVICES[0], only_start, open_llm, tiny_vision("ovis2")[0], **LIMITS, **EAGER) as child:
        child.assert_refused("joins images to text")


def open_with_a_mask_of_image_tokens(folder, **options):
    """By such a mask ERNIE-4.5-VL sends an image's tokens to experts of their own."""
    from vllm.model_executor.models.llava import LlavaForConditionalGeneration as Model

    embed = Model.embed_input_ids

    def note_and_embed(model, ids, images=None, is_multimodal=None):
        model.mask = is_multimodal
        return embed(model, ids, images, is_multimodal=is_multimodal)

    Model.embed_input_ids = note_and_embed
    open_llm(folder, **options)


@slow
def test_a_model_that_notes_which_tokens_are_an_image_is_refused():
    with Child(DEVICES[0], open_with_a_mask_of_image_tokens, tiny_vision("llava")[0], **LIMITS, **EAGER) as child:
        child.assert_refused("joins images to text")
