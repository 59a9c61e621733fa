"""Values for `--speculative-config`."""

import json

import pytest

from vllm_gaudi.plugin.compat import vllm_version

DRAFTS = 3
NGRAMS = {"method": "ngram_gpu", "num_speculative_tokens": DRAFTS, "prompt_lookup_min": 1, "prompt_lookup_max": 3}

needs_speculation = pytest.mark.skipif(not vllm_version.serves_speculation, reason="refused on this vLLM")


def by_model(folder):
    return {"method": "draft_model", "model": folder, "num_speculative_tokens": DRAFTS}


def as_flag(asked):
    return "--speculative-config " + json.dumps(asked, separators=(",", ":"))
