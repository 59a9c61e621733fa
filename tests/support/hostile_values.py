"""Awkward JSON values, and a way to plant them in a good document. None of them is an address."""

import copy
import math

from tests.support.models import EOS, VOCABULARY

TEXTS = ["", " ", "\n", "a", "ab", "0", "-1", "\0", "a\0b", "é", "😀", "\uffff", "\\", '"', "{", "%s{0}", "<eos>"]
TEXTS += ["\ud800", "a\udfff", "x" * 3000, "{{ 7 }}", "null", "[]", "{}", "auto", "none", "required"]
INTEGERS = [0, 1, 2, 3, -1, -2, 21, EOS, VOCABULARY, 499, 10**6, 2**31, 2**63 - 1, 2**63, -(2**63) - 1, 2**64, 10**400]
FLOATS = [0.0, -0.0, 0.5, 1.5, 5e-324, 1e-40, 1e39, 1e308, -1e308, math.inf, -math.inf, math.nan]


def nested(depth, wrap=lambda inner: [inner], core=1):
    for _ in range(depth):
        core = wrap(core)
    return core


def text(rng):
    return rng.choice(TEXTS)


def value(rng, like=None):
    """Most often of the same type as `like`, so that it gets past the check of types."""
    kinds = [bool, int, float, str, list, dict, type(None)]
    kind = type(like) if like is not None and rng.random() < 0.75 else rng.choice(kinds)
    if kind is bool:
        return rng.random() < 0.5
    if kind is int:
        return rng.choice(INTEGERS)
    if kind is float:
        return rng.choice(FLOATS)
    if kind is str:
        return text(rng)
    if kind is type(None):
        return None
    if rng.random() < 0.05:
        return nested(rng.choice([30, 100, 400]), rng.choice([lambda inner: [inner], lambda inner: {"a": inner}]))
    if kind is list:
        return [value(rng, like[0] if like and isinstance(like, list) else None) for _ in range(rng.randrange(3))]
    return {text(rng): value(rng) for _ in range(rng.randrange(3))}


def spoil(rng, document):
    """A copy in which one place, at any depth, is replaced or removed."""
    document = copy.copy(document)
    if not document:
        return document
    place = rng.choice(list(document) if isinstance(document, dict) else range(len(document)))
    if isinstance(document[place], dict | list) and rng.random() < 0.8:
        document[place] = spoil(rng, document[place])
    elif rng.random() < 0.15:
        del document[place]
    else:
        document[place] = value(rng, document[place])
    return document
