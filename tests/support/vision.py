"""Tiny random models that take images, and transformers as the judge of what they should say."""

import base64
import copy
import functools
import io
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from tests.support import speech
from tests.support.families import FAMILIES
from tests.support.models import BASE, DENSE, EOS, MOE, Judge, byte_tokenizer, name_as_published, scratch, vary_weights
from tests.support.offline import COUNT

_SIGLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 128,
    "patch_size": 4,
}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_GEMMA3_TOKENS = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
_GEMMA4_TOKENS = {
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "video_token": "<|video|>",
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
}
_WIDE = {"initializer_range": 0.1}  # so that an answer depends on its images


def _tokenizer(named, placeholder, others=()):
    tokenizer = byte_tokenizer(named, others)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.chat_template = (
        "{% for message in messages %}{% for part in message['content'] %}"
        f"{{{{ '{placeholder}' if part['type'] == 'image' else "
        f"'{placeholder.replace('image', 'video')}' if part['type'] == 'video' else "
        f"'{placeholder.replace('image', 'audio')}' if part['type'] == 'audio' else part['text'] }}}}"
        "{% endfor %}{% endfor %}:"
    )
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}
    return tokenizer, ids


def _qwen(kind, vision):
    import transformers

    tokenizer, ids = _tokenizer(_QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>")
    size = {"shortest_edge": 4 * 64, "longest_edge": 150 * 64}
    images = transformers.Qwen2VLImageProcessor(patch_size=4, size=size)
    is_older = kind == "qwen2_5_vl"
    videos = (transformers.Qwen2VLVideoProcessor if is_older else transformers.Qwen3VLVideoProcessor)(
        patch_size=4, size=size, image_mean=images.image_mean, image_std=images.image_std
    )
    processor = (transformers.Qwen2_5_VLProcessor if is_older else transformers.Qwen3VLProcessor)(
        images, tokenizer, videos
    )
    return kind, FAMILIES[kind][1], {**_QWEN, **vision}, ids, processor


def _gemma3():
    import transformers

    tokenizer, ids = _tokenizer(_GEMMA3_TOKENS, "<start_of_image>", ["\n" * count for count in (1, 2, 3, 4)])
    images = transformers.Gemma3ImageProcessor(size={"height": 48, "width": 48})
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=36)  # more than the window
    own = {name.replace("_id", "_index"): number for name, number in ids.items()}
    vision = {**_SIGLIP, "image_size": 48, "patch_size": 4, "vision_use_head": False}
    return "gemma3", DENSE["gemma3"][1], vision, {**own, "mm_tokens_per_image": 36}, processor


def _gemma4(text, **others):
    import transformers

    tokenizer, ids = _tokenizer(_GEMMA4_TOKENS, "<|image|>")
    processor = transformers.Gemma4Processor(
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(feature_size=16),
        image_processor=transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70),
        tokenizer=tokenizer,
        video_processor=transformers.Gemma4VideoProcessor(patch_size=4),
        image_seq_length=70,
        audio_seq_length=100,
    )
    sizes = {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256, "default_output_length": 70}
    return "gemma4", {**text, "pad_token_id": 0}, {**_SIGLIP, "patch_size": 4, **sizes}, {**ids, **others}, processor


def _smolvlm():
    import transformers

    named = {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
        "end_of_utterance_token": "<end_of_utterance>",
    }
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer, ids = _tokenizer(named, "<image>", [*places, "\n\n"])
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=16)
    own = {"image_token_id": ids["image_token_id"], "scale_factor": 2, "pad_token_id": None}
    return "idefics3", {"model_type": "llama"}, {**_SIGLIP, "image_size": 32, "patch_size": 4}, own, processor


def _llava():
    import transformers

    tokenizer, ids = _tokenizer({"image_token": "<image>"}, "<image>")
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 24}, crop_size=24)
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    vision = {**_SIGLIP, "model_type": "clip_vision_model", "image_size": 24, "patch_size": 4}
    return "llava", {"model_type": "llama"}, vision, ids, transformers.LlavaProcessor(images, tokenizer, **options)


def _llama4():
    import transformers

    others = ["<|image_start|>", "<|image_end|>", "<|tile_x_separator|>", "<|tile_y_separator|>", "<|image|>"]
    tokenizer, ids = _tokenizer({"image_token": "<|patch|>"}, "<|image|>", others)
    images = transformers.Llama4ImageProcessor(size={"height": 32, "width": 32}, max_patches=2)
    processor = transformers.Llama4Processor(images, tokenizer, patch_size=4)
    widths = {"intermediate_size": 128, "vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
    vision = {**_SIGLIP, "image_size": 32, "patch_size": 4, **widths}
    return "llama4", MOE["llama4"][1], vision, {"image_token_index": ids["image_token_id"]}, processor


def _glm4v():
    import transformers

    named = {"image_token": "<|image|>", "video_token": "<|video|>"}
    for kind in ("image", "video"):
        named |= {f"{kind}_start_token": f"<|begin_of_{kind}|>", f"{kind}_end_token": f"<|end_of_{kind}|>"}
    tokenizer, ids = _tokenizer(named, "<|begin_of_image|><|image|><|end_of_image|>")
    sizes = {"patch_size": 4, "size": {"shortest_edge": 2 * 4 * 64, "longest_edge": 2 * 150 * 64}}
    images, videos = transformers.Glm4vImageProcessor(**sizes), transformers.Glm4vVideoProcessor(**sizes)
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 3, 3]}
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    text = {**experts, "rope_parameters": rope, "head_dim": 32, "use_qk_norm": False}
    vision = {**_QWEN, "image_size": 24, "intermediate_size": 64}
    return "glm4v_moe", text, vision, ids, transformers.Glm4vProcessor(images, tokenizer, videos)


def _ovis2():
    import transformers

    marks = ["<IMG_START>", "<IMG_GRID>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>"]
    tokenizer, _ = _tokenizer({}, "<image>", ["<image>", "<IMG_ATOM>", *marks])
    images = transformers.Ovis2ImageProcessor(size={"height": 24, "width": 24})
    atom, *indicators = tokenizer.convert_tokens_to_ids(["<IMG_ATOM>", *marks])
    own = {"image_token_id": atom, "visual_indicator_token_ids": indicators, "hidden_size": 128, "vocab_size": 288}
    vision = {**_SIGLIP, "image_size": 24, "patch_size": 4, "vocab_size": 64}
    return "ovis2", {}, vision, own, transformers.Ovis2Processor(images, tokenizer, image_seq_length=36)


def _deepseek_ocr2():
    import transformers

    tokenizer, ids = _tokenizer({"image_token": "<image>"}, "<image>")
    images = transformers.DeepseekOcr2ImageProcessor(max_patches=2)
    sam = {**_SIGLIP, **_WIDE, "output_channels": 8, "global_attn_indexes": [], "downsample_channels": [8, 32]}
    del sam["intermediate_size"]
    vision = {"sam_config": sam, "encoder_config": {**_SIGLIP, **_WIDE, "num_key_value_heads": 2, "vocab_size": 8}}
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1}
    text = {**experts, "topk_group": 1, "mlp_layer_types": ["dense", "sparse"]}
    return "deepseek_ocr2", text, vision, ids, transformers.DeepseekOcr2Processor(images, tokenizer)


_AUDIO = {**_WIDE, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 32}
_AUDIO["subsampling_conv_channels"] = [16, 4]
_LEVELS = {"num_position_embeddings": 16}
VISION = {
    "smolvlm": _smolvlm,
    "llava": _llava,
    "gemma3": _gemma3,
    "llama4": _llama4,
    "gemma4": lambda: _gemma4({**FAMILIES["gemma4"][1], "use_bidirectional_attention": "vision"}),
    "gemma4_e4b": lambda: _gemma4(FAMILIES["gemma4_e4b"][1], audio_config=_AUDIO),
    "qwen2_5_vl": lambda: _qwen("qwen2_5_vl", {"fullatt_block_indexes": [1], "window_size": 32}),
    "qwen3_vl": lambda: _qwen("qwen3_vl", {**_LEVELS, "deepstack_visual_indexes": [0, 1]}),
    "qwen3_5": lambda: _qwen("qwen3_5", _LEVELS),
    "glm4v": _glm4v,
}
IN_TRANSFORMERS_CODE = {"ovis2": _ovis2, "deepseek_ocr2": _deepseek_ocr2}
LIMITS = {"max_model_len": 512, "max_num_batched_tokens": 80}


@functools.cache
def tiny_vision(name, **changes):
    """The folder of a saved model, and its judge."""
    from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

    kind, text, vision, own, processor = {**VISION, **IN_TRANSFORMERS_CODE}[name]()
    text = copy.deepcopy({**BASE, **text, **changes})
    tied = text["tie_word_embeddings"]
    config = AutoConfig.for_model(
        kind, text_config=text, vision_config={**vision, **_WIDE}, tie_word_embeddings=tied, **own
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    if getattr(listener := getattr(model.base_model, "audio_tower", None), "_supports_sdpa", False):
        listener.set_attn_implementation("sdpa")  # transformers 5.13 reads the eager mask inverted
    vary_weights(model)
    model.get_output_embeddings().weight.data[EOS + 1 :] *= (
        0.01  # transformers would miscount a placeholder in an answer
    )
    for name, weight in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # it starts as zeros
            weight.data.normal_(std=0.2)
    folder = Path(tempfile.mkdtemp(dir=scratch().name))
    model.save_pretrained(folder)
    name_as_published(folder / "model.safetensors")
    processor.chat_template = processor.tokenizer.chat_template
    processor.save_pretrained(folder)
    return str(folder), VisionJudge(model, AutoProcessor.from_pretrained(folder))


def picture(width, height, seed=0):
    """Blotches, which survive a resize as noise would not."""
    blotches = np.random.default_rng((width, height, seed)).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(blotches).resize((width, height), Image.Resampling.BICUBIC)


def sound(seconds, seed=0):
    """A few tones that come and go."""
    rng = np.random.default_rng(seed)
    times = np.arange(round(seconds * speech.RATE)) / speech.RATE
    tones = (np.sin(rng.uniform(600, 30000) * times) * np.sin(rng.uniform(2, 20) * times) for _ in range(4))
    return (sum(tones) / 5 + rng.normal(0, 0.01, len(times))).astype(np.float32)


def kind_of(part):
    return "text" if isinstance(part, str) else "audio" if isinstance(part, np.ndarray) else "image"


def message(*parts):
    """One user's message of texts, pictures and sounds, as transformers takes it."""
    return [{"role": "user", "content": [{"type": kind_of(part), kind_of(part): part} for part in parts]}]


def audio_part(file):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(file).decode(), "format": "wav"}}


def as_png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def openai_message(*parts):
    """The same for the openai client. A picture may also be a file's bytes."""

    def entry(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if isinstance(part, np.ndarray):
            return audio_part(speech.as_file(part, subtype="FLOAT"))
        data = base64.b64encode(part if isinstance(part, bytes) else as_png(part)).decode()
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

    return [{"role": "user", "content": [part if isinstance(part, dict) else entry(part) for part in parts]}]


class VisionJudge:
    def __init__(self, model, processor, **sizing):
        self.model = model
        self.sizing = sizing
        self.processor = processor

    def prompt(self, parts):
        """As vLLM's offline engine takes it."""
        text = self.processor.apply_chat_template(message(*parts), add_generation_prompt=True)
        media = {kind: [part for part in parts if kind_of(part) == kind] for kind in ("image", "audio")}
        media = {kind: items for kind, items in media.items() if items}
        return {"prompt": text, **({"multi_modal_data": media} if media else {})}

    def seeing(self, parts):
        """A text model's judge, for tokens that start with this prompt's."""
        prompt = self.prompt(parts)
        media = prompt.get("multi_modal_data", {})
        given = {"images": [media["image"]], **self.sizing} if "image" in media else {}
        given |= {"audio": media["audio"]} if "audio" in media else {}
        inputs = self.processor(text=[prompt["prompt"]], add_special_tokens=False, return_tensors="pt", **given)
        return _Seeing(self.model, dict(inputs))

    def assert_answers(self, prompts, answers, tolerance=2e-3):
        import pytest

        for parts, (tokens, output, logprobs) in zip(prompts, answers, strict=True):
            judge = self.seeing(parts)
            assert tokens == judge.inputs["input_ids"][0].tolist()
            judge.assert_greedy(tokens, output, COUNT)
            assert logprobs == pytest.approx(judge.logprobs(tokens, output)[len(tokens) - 1 :], abs=tolerance)


def _widened(value):
    """Llama 4's processor gives 16-bit pixels."""
    return value.float() if getattr(value, "dtype", None) == torch.bfloat16 else value


class _Seeing(Judge):
    def __init__(self, model, inputs):
        super().__init__(model)
        self.inputs = {name: _widened(each) for name, each in inputs.items()}

    def in_dtype(self, dtype):
        return _Seeing(super().in_dtype(dtype).model, self.inputs)

    @torch.inference_mode()
    def logits(self, tokens):
        inputs = {**self.inputs, "input_ids": torch.tensor([tokens])}
        added = len(tokens) - self.inputs["input_ids"].shape[1]
        for name in inputs.keys() & {"attention_mask", "token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, added), value=int(name == "attention_mask"))
        return self.model(**inputs, use_cache=False).logits[0].float()


def ask(llm, prompts, adapter=None, **options):
    """(prompt, tokens, their logprobs) for each."""
    from vllm import SamplingParams

    params = SamplingParams(**{"temperature": 0, "max_tokens": COUNT, "ignore_eos": True, "logprobs": 0, **options})
    answers = []
    for result in llm.generate(prompts, params, lora_request=adapter, use_tqdm=False):
        output = result.outputs[0]
        values = [report[token].logprob for token, report in zip(output.token_ids, output.logprobs, strict=True)]
        answers.append((list(result.prompt_token_ids), list(output.token_ids), values))
    return answers
