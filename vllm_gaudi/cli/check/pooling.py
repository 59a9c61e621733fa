"""Runs a pooling model on texts of mixed lengths, and compares its results with those of transformers."""

from collections.abc import Iterator, Sequence

import torch
import transformers
from torch import Tensor
from vllm import PoolingOutput, PoolingParams
from vllm.model_executor.models.adapters import _load_st_projector

from vllm_gaudi.cli.check.engine import EngineCheck
from vllm_gaudi.cli.check.reference_model import load_reference_model
from vllm_gaudi.cli.check.results import Result, compared
from vllm_gaudi.features.pooling.saved_layers import pool_text
from vllm_gaudi.plugin.compat.settled import of_type, present
from vllm_gaudi.plugin.features.saved_head import modes_on_the_host, saved_projector, saved_width
from vllm_gaudi.plugin.frontend.pooling_options import SECOND_TEXT

_BUILDERS = {
    "embed": transformers.AutoModel,
    "token_embed": transformers.AutoModel,
    "classify": transformers.AutoModelForSequenceClassification,
    "token_classify": transformers.AutoModelForTokenClassification,
}
_ADVICE = "Please report this, with --json."


class PoolingCheck(EngineCheck):
    def load_reference(self) -> None:
        model = self.config.model_config
        self.task = present(model.get_pooling_task(self.engine.get_supported_tasks()))
        self.label_tokens = getattr(model.hf_config, "classifier_from_token", None)  # a reranker made of a chat model
        self.tolerance = 0.01 if model.dtype == torch.float32 and not model.quantization else 0.1
        self.reference = None
        if builder := transformers.AutoModelForCausalLM if self.label_tokens else _BUILDERS.get(self.task):
            self.reference, _ = load_reference_model(self.config, builder)
            self.projector = (self.task == "embed" and saved_projector(model)) or _load_st_projector(model)

    def scenarios(self) -> Iterator[Result]:
        budget = self.config.scheduler_config.max_num_batched_tokens
        texts = [self._prompt(length) for length in (2, 9, 40, 130, budget + budget // 2)]
        together = self._pool(texts)
        if self.reference is None:
            yield Result("mixed batch", "skip", f"transformers has no task {self.task}")
        else:
            yield self._compare("mixed batch", together, list(map(self._expected, texts)))
        alone = [self._pool([text])[0] for text in texts]  # and from the prefix cache, if there is one
        yield self._compare("each text alone", alone, together)

    def _compare(self, name: str, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> Result:
        ours, theirs = (torch.cat([each.flatten().float() for each in results]) for results in (actual, expected))
        return compared(name, float((ours - theirs).abs().max() / theirs.abs().max()), self.tolerance, _ADVICE)

    def _second_text(self, text: Sequence[int]) -> int | None:
        is_pair = self.task == "classify" and getattr(self.config.model_config.hf_config, "type_vocab_size", 0) > 1
        return len(text) // 2 if is_pair else None

    def _pool(self, texts: Sequence[list[int]]) -> list[Tensor]:
        """Gives the results before they are normalized, or go through a softmax."""
        for number, text in enumerate(texts):
            second = self._second_text(text)
            of_pair = {SECOND_TEXT: second} if second else None
            params = PoolingParams(task=self.task, use_activation=False, extra_kwargs=of_pair)
            self.engine.add_request(str(number), {"prompt_token_ids": text}, params)
        outputs: dict[str, Tensor] = {}
        while self.engine.has_unfinished_requests():
            for output in self.engine.step():
                outputs[output.request_id] = of_type(output.outputs, PoolingOutput).data
        return [outputs[str(number)] for number in range(len(texts))]

    @torch.no_grad()
    def _expected(self, text: list[int]) -> Tensor:
        assert self.reference is not None
        model = self.config.model_config
        second = self._second_text(text)
        types = {"token_type_ids": (torch.arange(len(text)) >= second)[None].long()} if second else {}
        output = self.reference(torch.tensor([text]), **types)
        if self.label_tokens:
            scores = output.logits[0, -1, self.engine.get_tokenizer().convert_tokens_to_ids(self.label_tokens)]
            return scores.diff() if getattr(model.hf_config, "method", None) == "from_2_way_softmax" else scores
        if self.task.endswith("classify"):
            return output.logits[0]
        states = output.last_hidden_state[0]
        if self.task == "embed" and (modes := modes_on_the_host(model)):
            states = pool_text(states, modes)
        elif self.task == "embed":
            reduced = {"CLS": states[0], "LAST": states[-1], "MEAN": states.mean(0)}
            states = reduced[present(model.pooler_config).get_seq_pooling_type()]
        states = self.projector.float()(states) if self.projector else states
        return states[..., : present(model.pooler_config).dimensions or saved_width(model, self.task)]
