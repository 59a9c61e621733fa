"""Models that sentence-transformers has saved, against that library's own results."""

import json
import re
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support.devices import DEVICES
from tests.support.models import scratch, vary_weights
from tests.support.offline import EAGER, open_llm
from tests.support.pooling import tiny_pooler
from tests.support.processes import Child, isolated

slow = pytest.mark.slow
WIDTH = 128
MAX_LENGTH = 40
TEXTS = ["a", "One text, and not a long one.", "This one is cut off at the length that was saved. " * 2]
ALL_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def library():
    from sentence_transformers.sentence_transformer import modules

    return modules


def plain_text(transformer):
    """The tiny tokenizer has a chat template, and no padding."""
    transformer.modality_config.pop("message", None)
    transformer.tokenizer.pad_token = transformer.tokenizer.eos_token
    return transformer


def saved(*later_modules, name="bert", prepare=plain_text, **settings):
    from sentence_transformers import SentenceTransformer

    transformer = prepare(library().Transformer(tiny_pooler(name)[0], max_seq_length=MAX_LENGTH))
    vary_weights(nn.ModuleList(later_modules))
    folder = tempfile.mkdtemp(dir=scratch().name)
    SentenceTransformer(modules=[transformer, *later_modules], device="cpu", **settings).save(folder)
    return folder


def pooling(mode, **options):
    return library().Pooling(WIDTH, mode, **options)


def with_every_module():
    modules = library()
    head = [
        modules.Dense(6 * WIDTH, 48, use_residual=True),
        modules.Normalize(),
        modules.Dropout(0.5),
        modules.Dense(48, 48, bias=False, activation_function=nn.Softsign(), use_residual=True),
        modules.LayerNorm(48),
        modules.Normalize(),
    ]
    return saved(pooling(ALL_MODES), *head, truncate_dim=20)


def in_the_older_form(folder, **flags):
    listing = Path(folder, "modules.json")
    older = [
        {**entry, "type": f"sentence_transformers.models.{entry['type'].rpartition('.')[2]}"}
        for entry in json.loads(listing.read_text())
    ]
    listing.write_text(json.dumps(older))
    Path(folder, "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": WIDTH, **flags}))
    return folder


def embed(folder, **options):
    llm = open_llm(folder, max_model_len=None, max_num_batched_tokens=192, **options)
    outputs = llm.embed(TEXTS, tokenization_kwargs={"truncate_prompt_tokens": -1}, use_tqdm=False)
    return [output.outputs.embedding for output in outputs]


EMBEDDERS = {
    "mean": lambda: saved(pooling("mean"), library().Normalize()),
    "every module": with_every_module,
    "first token, projected": lambda: saved(pooling("cls"), library().Dense(WIDTH, 16)),
    "causal, last token": lambda: saved(pooling("lasttoken"), library().Normalize(), name="qwen3"),
    "causal, weighted": lambda: saved(pooling("weightedmean"), name="qwen3"),
    "older, two modes": lambda: in_the_older_form(
        saved(pooling("mean")), pooling_mode_mean_sqrt_len_tokens=True, pooling_mode_max_tokens=True
    ),
}


@pytest.mark.parametrize(
    "name", [name if name in ("mean", "every module") else pytest.param(name, marks=slow) for name in EMBEDDERS]
)
def test_embeddings_are_the_librarys(name):
    from sentence_transformers import SentenceTransformer

    folder = EMBEDDERS[name]()
    expected = SentenceTransformer(folder, device="cpu").encode(TEXTS, batch_size=1, convert_to_tensor=True)
    found = isolated(DEVICES[-1], embed, folder, **EAGER)
    torch.testing.assert_close(torch.tensor(found), expected, atol=2e-4, rtol=1e-4)


def classify(folder, tokens, **options):
    llm = open_llm(folder, max_num_batched_tokens=192, **options)
    return llm.classify({"prompt_token_ids": tokens}, use_tqdm=False)[0].outputs.probs


@slow
def test_a_rerankers_activation():
    from sentence_transformers import CrossEncoder

    source, judge = tiny_pooler("bert_scores")
    folder = tempfile.mkdtemp(dir=scratch().name)
    CrossEncoder(source, activation_fn=nn.Tanh(), device="cpu").save(folder)
    expected = CrossEncoder(folder, device="cpu").activation_fn(judge("classify", [5, 6, 7]))
    assert isolated(DEVICES[0], classify, folder, [5, 6, 7], **EAGER) == pytest.approx(expected.tolist(), abs=2e-4)


def outcomes(cases):
    from vllm import EngineArgs
    from vllm.config import PoolerConfig

    from vllm_gaudi.errors import StartupError

    found = []
    for folder, chosen in cases:
        try:
            pooler = chosen and PoolerConfig(seq_pooling_type=chosen)
            config = EngineArgs(model=folder, pooler_config=pooler).create_model_config()
            found.append(f"served by {config.pooler_config.seq_pooling_type}")
        except Exception as error:
            found.append(f"{'StartupError' if isinstance(error, StartupError) else type(error).__name__}: {error}")
    return found


def test_what_would_give_other_results_is_refused():
    modules = library()
    prompts = {"prompts": {"query": "query: "}}
    prompted = saved(pooling("mean"), **prompts, default_prompt_name="query")
    on_tokens = modules.Dense(WIDTH, WIDTH, module_input_name="token_embeddings")
    cases = [
        (saved(modules.CNN(WIDTH, WIDTH, [1]), pooling("mean")), None, "StartupError: .*module CNN"),
        (saved(on_tokens, pooling("mean")), None, "StartupError: .*module Dense as 1_Dense"),
        (saved(pooling("cls"), modules.Dense(WIDTH, 1, module_output_name="scores")), None, "StartupError: .*2_Dense"),
        (saved(on_tokens), None, "StartupError: .*module Dense without"),
        (prompted, None, 'StartupError: .*puts \'query: \' before each text.*"seq_pooling_type": "MEAN"'),
        (prompted, "MEAN", "served by MEAN"),
        (saved(pooling("mean"), **prompts), None, "served by MEAN"),
        (saved(pooling("mean", include_prompt=False), **prompts), None, "StartupError: .*out of the pooling"),
        (saved(pooling("mean"), prepare=lambda same: same), None, "StartupError: .*into the chat template"),
    ]
    found = isolated(DEVICES[0], outcomes, [case[:2] for case in cases])
    assert [(case[2], line) for case, line in zip(cases, found, strict=True) if not re.match(case[2], line)] == []


@slow
def test_a_module_without_its_weights_is_refused():
    folder = in_the_older_form(EMBEDDERS["first token, projected"](), pooling_mode_cls_token=True)
    Path(folder, "2_Dense/model.safetensors").unlink()
    with Child(DEVICES[0], embed, folder, **EAGER) as child:
        child.assert_refused("2_Dense cannot be loaded")
