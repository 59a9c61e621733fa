"""Runs a speech model on made-up clips, and compares its logprobs with those of transformers."""

from collections.abc import Iterator

import numpy as np
import torch
from transformers import AutoModelForSpeechSeq2Seq
from vllm.outputs import RequestOutput
from vllm.transformers_utils.processor import cached_processor_from_config

from vllm_gaudi.cli.check.engine import OUTPUT_TOKENS, EngineCheck
from vllm_gaudi.cli.check.media import rising_tone
from vllm_gaudi.cli.check.reference_model import load_reference_model
from vllm_gaudi.cli.check.results import Result
from vllm_gaudi.plugin.compat.settled import present

_PROMPT_TOKENS = (3, 9, 70)
_SECONDS = 5


class SpeechCheck(EngineCheck):
    reserved_tokens = OUTPUT_TOKENS + 1

    def load_reference(self) -> None:
        model = self.config.model_config
        self.reference, fp8_inputs = load_reference_model(self.config, AutoModelForSpeechSeq2Seq)
        self.extractor = cached_processor_from_config(model).feature_extractor
        self.tolerance = self._tolerance(fp8_inputs)

    def scenarios(self) -> Iterator[Result]:
        rate = self.extractor.sampling_rate
        clips = [rising_tone(number, _SECONDS, rate) for number in range(len(_PROMPT_TOKENS))]
        jobs = []
        for clip, length in zip(clips, _PROMPT_TOKENS, strict=True):
            heard = {"prompt": "", "multi_modal_data": {"audio": (clip, rate)}}
            prompt = {"encoder_prompt": heard, "decoder_prompt": {"prompt_token_ids": self._prompt(length)}}
            jobs.append((prompt, self._params(logprobs=0)))
        error = float(np.max(list(map(self._error, clips, self._generate(jobs)))))
        detail = f"logprobs are within {error:.3f} of transformers'; {self.tolerance} is allowed"
        yield Result("clips", "ok" if error <= self.tolerance else "FAIL", detail)

    @torch.no_grad()
    def _error(self, clip: np.ndarray, output: RequestOutput) -> float:
        tokens = list(output.outputs[0].token_ids)
        reports = present(output.outputs[0].logprobs)
        ours = torch.tensor([present(report)[token].logprob for token, report in zip(tokens, reports, strict=True)])
        features = self.extractor(clip, sampling_rate=self.extractor.sampling_rate, return_tensors="pt").input_features
        history = torch.tensor([[*present(output.prompt_token_ids), *tokens[:-1]]])
        logits = self.reference(features, decoder_input_ids=history).logits[0, -len(tokens) :]
        return float((ours - logits.log_softmax(-1)[range(len(tokens)), tokens]).abs().max())
