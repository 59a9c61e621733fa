"""Values for `--speculative-config`."""

import json

DRAFTS = 3
NGRAMS = {"method": "ngram_gpu", "num_speculative_tokens": DRAFTS, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


def by_model(folder):
    return {"method": "draft_model", "model": folder, "num_speculative_tokens": DRAFTS}


def as_flag(asked):
    return "--speculative-config " + json.dumps(asked, separators=(",", ":"))
