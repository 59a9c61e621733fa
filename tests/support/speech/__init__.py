"""Whisper, and three clips at 16 kHz. Flite spoke the English ones, and eSpeak NG the German one."""

import functools
import io
from pathlib import Path

import numpy as np
import soundfile
import torch

WHISPER = "openai/whisper-tiny"
RATE = 16000
NAMES = ("river", "call", "german")
_FILES = (
    *("model.safetensors", "generation_config.json", "preprocessor_config.json", "tokenizer.json"),
    *("tokenizer_config.json", "vocab.json", "merges.txt", "normalizer.json", "added_tokens.json", "config.json"),
)


def clip(name):
    return soundfile.read(Path(__file__).with_name(f"{name}.ogg"), dtype="float32")[0]


def as_file(samples, kind="WAV", rate=RATE, subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()


def silence(seconds):
    return np.zeros(int(seconds * RATE), np.float32)


@functools.cache
def whisper():
    """Its folder, and its judge."""
    from huggingface_hub import hf_hub_download

    *_, last = [hf_hub_download(WHISPER, name) for name in _FILES]
    folder = str(Path(last).parent)
    return folder, SpeechJudge(folder)


class SpeechJudge:
    def __init__(self, folder):
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        self.model = WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
        self.processor = WhisperProcessor.from_pretrained(folder)

    def features(self, samples):
        return self.processor(samples, sampling_rate=RATE, return_tensors="pt").input_features

    def tokens(self, samples, **options):
        return self.model.generate(self.features(samples), **options)[0].tolist()

    def text(self, samples, **options):
        return self.processor.decode(self.tokens(samples, **options), skip_special_tokens=True)

    @torch.inference_mode()
    def logprobs(self, samples, prompt, output, dtype=torch.float32):
        model = self.model if dtype == torch.float32 else type(self.model).from_pretrained(whisper()[0], dtype=dtype)
        inputs = torch.tensor([[*prompt, *output[:-1]]])
        logits = model(self.features(samples).to(dtype), decoder_input_ids=inputs).logits[0, len(prompt) - 1 :]
        return logits.float().log_softmax(-1)[range(len(output)), output].tolist()
