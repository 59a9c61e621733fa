import logging

import pytest

from vllm_gaudi.config.bucket_file import read_bucket_file
from vllm_gaudi.config.review import _on_buckets
from vllm_gaudi.config.settings import Settings
from vllm_gaudi.errors import StartupError
from vllm_gaudi.step.buckets import Buckets, Limits
from vllm_gaudi.step.user_buckets import user_ladders

LIMITS = Limits(max_tokens=1024, max_rows=128, max_length=2048, block_size=128, gather_blocks=512)
CLEAN = "(1, [128, 256], 0)\n(range(2, 7, 4), 1, 64)\n"
TRIPLES = {(1, 128, 0), (1, 256, 0), (2, 1, 64), (6, 1, 64)}


def buckets(**environ):
    return Buckets(LIMITS, user_ladders(Settings.read({f"VLLM_{k}": str(v) for k, v in environ.items()}), LIMITS))


def rows(strategy, **bounds):
    return buckets(BUCKETING_STRATEGY=strategy, **{f"DECODE_BS_BUCKET_{k}": v for k, v in bounds.items()}).rows


def test_strategies():
    assert rows("lin", MIN=2, STEP=32) == rows("", MIN=2, STEP=32) == (2, 4, 8, 16, 32, 64, 96, 128)
    assert rows("pad", MIN=16, STEP=16, MAX=128, PAD_MAX=32, PAD_PERCENT=25) == (16, 32, 48, 64, 80, 96, 128)
    assert buckets(EXPONENTIAL_BUCKETING="false").tokens == tuple(range(128, 1025, 128))
    assert buckets(PROMPT_SEQ_BUCKET_MIN=512, PROMPT_SEQ_BUCKET_STEP=512).tokens == (512, 1024)
    assert buckets(PROMPT_CTX_BUCKET_MIN=5, PROMPT_CTX_BUCKET_STEP=5).context == (6, 11, 16)
    assert buckets(PROMPT_BS_BUCKET_MAX=3, PROMPT_QUERY_BUCKET_MAX=128).tokens[:3] == (128, 256, 384)
    assert buckets(DECODE_BLOCK_BUCKET_MIN=256, DECODE_BLOCK_BUCKET_MAX=10**15).blocks == (256, 384, 512)


def test_overridden_variables_are_named(tmp_path):
    assert rows("exp", MAX=8) == Buckets(LIMITS).rows
    (tmp_path / "buckets").write_text(CLEAN)
    environ = {"VLLM_DECODE_BS_BUCKET_MAX": "8"}
    assert _on_buckets(Settings.read(environ)) == []
    environ["VLLM_BUCKETING_STRATEGY"] = "exp"
    (note,) = _on_buckets(Settings.read(environ))
    assert note.startswith("VLLM_DECODE_BS_BUCKET_MAX: No effect; the exp strategy")
    environ["VLLM_BUCKETING_FROM_FILE"] = str(tmp_path / "buckets")
    (warning,) = _on_buckets(Settings.read(environ))
    assert all(name in warning for name in environ)


def test_a_file_that_leaves_steps_uncovered_is_completed(tmp_path, caplog):
    caplog.set_level(logging.INFO, "vllm.gaudi")
    (tmp_path / "buckets").write_text(CLEAN)
    made = buckets(BUCKETING_FROM_FILE=tmp_path / "buckets")
    assert (made.tokens[:3], made.tokens[-1]) == ((128, 256, 320), 1024)
    assert (made.rows[:3], made.blocks[0], made.context[-1]) == ((2, 6, 8), 64, 16)
    assert "decode rows end at 6" in caplog.text


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        *(CLEAN.encode(encoding) for encoding in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        "# größen\n\n  (1,\t[128, 256,], 0,),  # prompts\nrange(2, 7, 4),\xa01, 64".encode(),
        ("# größen\n" + CLEAN).encode("cp1252"),
    ],
)
def test_files_as_people_save_them(tmp_path, saved):
    (tmp_path / "buckets").write_bytes(saved)
    assert read_bucket_file(tmp_path / "buckets") == TRIPLES


@pytest.mark.parametrize(
    "line",
    [
        "(1, 128)",
        "(1, 1,024, 0)",
        "(1, 128.0, 0)",
        "(1, -128, 0)",
        "(0, 128, 0)",
        "(True, 128, 0)",
        "(1, [], 0)",
        "(1, range(1, 9, 0), 0)",
        "(1, 2**7, 0)",
        "(1, 128, open(MARK, 'w').close())",
        "(1, range(1, 10000000000000000000000000), 0)",
        "(range(1, 100), range(1, 100), range(1, 100))",
        "(" * 5000,
    ],
)
def test_a_bad_line_is_named_and_never_run(tmp_path, line):
    (tmp_path / "buckets").write_text(f"(1, 128, 0)\n{line}\n".replace("MARK", repr(str(tmp_path / "ran"))))
    with pytest.raises(StartupError, match=r"VLLM_BUCKETING_FROM_FILE.*line 2"):
        read_bucket_file(tmp_path / "buckets")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "cannot be read"), ("# nothing", "no bucket"), ("#" * 2**21, "larger")],
    ids=["missing", "empty", "huge"],
)
def test_unusable_files(tmp_path, text, message):
    if text:
        (tmp_path / "buckets").write_text(text)
    with pytest.raises(StartupError, match=message):
        read_bucket_file(tmp_path / "buckets")
