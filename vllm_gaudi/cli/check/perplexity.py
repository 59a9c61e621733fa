"""Compares the served model's perplexity on a text with that of transformers, unquantized, on the CPU."""

import copy
import math
from collections.abc import Iterator

import torch
from vllm import LLMEngine, SamplingParams
from vllm.config import ModelConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.inputs import TokensPrompt
from vllm.outputs import RequestOutput
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_gaudi.cli.check.engine import start_engine
from vllm_gaudi.cli.check.processes import in_own_process
from vllm_gaudi.cli.check.reference_model import load_reference_model
from vllm_gaudi.cli.check.results import Result, Status, progress
from vllm_gaudi.errors import StartupError
from vllm_gaudi.plugin.compat.settled import of_type, present

WINDOWS = 8
WINDOW_TOKENS = 512  # at most
_FEWEST_TOKENS = 16  # of a window
_REFERENCE_WINDOWS = 4  # at once, since each pass reads the whole checkpoint
_TOLERATED = 1.05


class Perplexity:
    """The text's first tokens are cut into windows of one length, and each is scored from its own start."""

    def __init__(self, text: str, model: ModelConfig) -> None:
        if model.runner_type != "generate" or model.is_encoder_decoder or model.skip_tokenizer_init:
            raise StartupError("--perplexity needs a model that goes on with a text, and its tokenizer.")
        tokenizer = present(cached_tokenizer_from_config(model))
        start = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
        tokens = tokenizer.encode(text, add_special_tokens=False)
        length = min(len(tokens) // WINDOWS, min(WINDOW_TOKENS, model.max_model_len - 1) - len(start))
        if len(tokens) < WINDOWS * _FEWEST_TOKENS:
            raise StartupError(f"The text has {len(tokens)} tokens, and --perplexity needs {WINDOWS * _FEWEST_TOKENS}.")
        self.windows = [start + tokens[number * length :][:length] for number in range(WINDOWS)]

    def measure(self, engine_args: EngineArgs, original: str | None) -> Iterator[Result]:
        for_decodes = copy.deepcopy(engine_args)
        progress(f"Loading and warming up {engine_args.model}")
        engine = start_engine(engine_args)
        try:
            progress("Scoring the text")
            yield self._of_reference(engine.vllm_config, original)
            yield self._compared("perplexity, prompts", engine)
        finally:
            engine.engine_core.shutdown()
        progress("Starting again, to score the text one token a step")
        yield in_own_process(self._in_decodes, for_decodes)

    @torch.no_grad()
    def _of_reference(self, config: VllmConfig, original: str | None) -> Result:
        if original:
            trusts = config.model_config.trust_remote_code
            config = copy.copy(config)
            config.model_config = EngineArgs(model=original, trust_remote_code=trusts).create_model_config()
        reference, _ = load_reference_model(config)
        losses = []
        for batch in torch.tensor(self.windows).split(_REFERENCE_WINDOWS):
            for logits, window in zip(reference(input_ids=batch).logits, batch, strict=True):
                losses.append(torch.nn.functional.cross_entropy(logits[:-1].float(), window[1:]))
        self.expected = float(torch.stack(losses).mean().exp())
        is_rounded = config.model_config.model_arch_config.quantization_config
        advice = "It has the checkpoint's rounded weights. Name the 16-bit original in --reference." * bool(is_rounded)
        scope = f"{WINDOWS} windows of {len(self.windows[0])} tokens"
        if len(self.windows[0]) < WINDOW_TOKENS // 2:
            advice += " So few tokens give a rough figure. A text of 4,096 tokens and a context of 512 are enough."
        return Result("perplexity, reference", "ok", f"{self.expected:.3f} in transformers, on {scope}", advice.strip())

    def _in_decodes(self, engine_args: EngineArgs) -> Result:
        """Steps that take one token of each prompt run as decodes do. That is a setting of the whole engine."""
        engine_args.long_prefill_token_threshold = 1
        engine_args.enable_chunked_prefill = True
        engine_args.max_num_seqs = WINDOWS
        engine_args.max_model_len = len(self.windows[0]) + 1
        engine_args.speculative_config = None
        engine_args.language_model_only = True
        engine = start_engine(engine_args)
        try:
            return self._compared("perplexity, decodes", engine)
        finally:
            engine.engine_core.shutdown()

    def _compared(self, name: str, engine: LLMEngine) -> Result:
        logprobs = self._logprobs(engine)
        found = float((-torch.tensor(logprobs).mean()).exp())
        detail = f"{found:.3f}, which is {found / self.expected - 1:+.2%} from the reference"
        if found <= _TOLERATED * self.expected:
            return Result(name, "ok", detail)
        status: Status = "warn" if math.isfinite(found) else "FAIL"
        return Result(name, status, detail, "To see which costs it, check without an FP8 cache, then in 16 bits.")

    def _logprobs(self, engine: LLMEngine) -> list[float]:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        engine.sleep(0)  # until all are there: vLLM 0.36.0 does not cut a prompt that is alone
        for number, window in enumerate(self.windows):
            engine.add_request(f"window {number}", TokensPrompt(prompt_token_ids=window), params)
        engine.wake_up(["scheduling"])
        logprobs = []
        while engine.has_unfinished_requests():
            for output in (of_type(each, RequestOutput) for each in engine.step() if each.finished):
                scored = zip(present(output.prompt_token_ids), present(output.prompt_logprobs), strict=True)
                logprobs += [report[token].logprob for token, report in scored if report]
        return logprobs
