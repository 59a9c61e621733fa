"""Reads the file that VLLM_BUCKETING_FROM_FILE names. It is parsed, never evaluated."""

import ast
import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path

from vllm_gaudi.errors import StartupError

MAX_BYTES = 1 << 20
MAX_BUCKETS = 100_000
_FORM = "expected (batch, query, blocks), each a whole number, a [list] of them or a range(start, stop[, step])"


def read_bucket_file(path: Path) -> set[tuple[int, int, int]]:
    """Gives all (batch, query, blocks) triples that the file's lines stand for."""
    where = f"VLLM_BUCKETING_FROM_FILE: {path}"
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise StartupError(f"{where} cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise StartupError(f"{where} is larger than {MAX_BYTES:,} bytes")

    buckets: set[tuple[int, int, int]] = set()
    total = 0
    for number, line in enumerate(_decode(data).splitlines(), start=1):
        text = " ".join(line.partition("#")[0].replace("\ufeff", "").split())
        if not text:
            continue
        try:
            batches, queries, blocks = _parse(text)
            total += math.prod(len(values[: MAX_BUCKETS + 1]) for values in (batches, queries, blocks))
            if total > MAX_BUCKETS:
                raise ValueError(f"the file expands to more than {MAX_BUCKETS:,} buckets")
            if 0 in batches or 0 in queries:
                raise ValueError("batch and query must be at least 1")
        except ValueError as error:
            raise StartupError(f"{where}, line {number} ({text[:80]!r}): {error}") from None
        buckets.update(itertools.product(batches, queries, blocks))
    if not buckets:
        raise StartupError(f"{where} holds no bucket")
    return buckets


def _decode(data: bytes) -> str:
    # Only comments may hold other letters than ASCII, so their encoding does not matter.
    return data.decode(json.detect_encoding(data), errors="replace").rstrip("\x1a")


def _parse(text: str) -> list[Sequence[int]]:
    try:
        node = ast.parse(text.rstrip(", "), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(_FORM) from None
    if not isinstance(node, ast.Tuple) or len(node.elts) != 3:
        raise ValueError(_FORM)
    axes = [_values(item) for item in node.elts]
    if not all(axes):
        raise ValueError("a list or range is empty")
    return axes


def _values(node: ast.expr) -> Sequence[int]:
    match node:
        case ast.List(elts=items):
            return [_number(item) for item in items]
        case ast.Call(func=ast.Name(id="range"), args=args, keywords=[]) if len(args) in (2, 3):
            return range(*map(_number, args))
    return [_number(node)]


def _number(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return node.value
    raise ValueError(_FORM)
