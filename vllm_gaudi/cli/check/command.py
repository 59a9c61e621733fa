"""Runs the checks in order, and prints their report. vLLM is imported late, since it may be what is wrong."""

import dataclasses
import importlib.util
import json
import sys
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from vllm_gaudi.cli.check.processes import in_own_process
from vllm_gaudi.cli.check.results import HEADER, Result, failure, progress
from vllm_gaudi.cli.load import Load
from vllm_gaudi.errors import NO_VLLM, StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Text(NamedTuple):
    """It is what --perplexity is measured on, and against."""

    content: str
    reference: str | None


def check(serve_flags: list[str], load: Load | None, text: Text | None, as_json: bool, report: TextIO) -> int:
    if importlib.util.find_spec("vllm") is None:
        print(json.dumps(_report([Result("vllm", "FAIL", NO_VLLM)])) if as_json else NO_VLLM, file=report)
        return 1
    table = sys.stderr if as_json else report
    print(HEADER, file=table, flush=True)
    results = []
    for result in _checks(serve_flags, load, text):
        results.append(result)
        print(result.line(), file=table, flush=True)
    failed = list(dict.fromkeys(result.name for result in results if result.status == "FAIL"))
    print(f"\nFailed: {', '.join(failed)}." if failed else "\nAll checks passed.", file=table, flush=True)
    if as_json:
        print(json.dumps(_report(results), indent=2), file=report)
    return 1 if failed else 0


def _report(results: list[Result]) -> dict[str, object]:
    is_ok = all(result.status != "FAIL" for result in results)
    return {"ok": is_ok, "checks": [*map(dataclasses.asdict, results)]}


def _checks(serve_flags: list[str], load: Load | None, text: Text | None) -> Iterator[Result]:
    stage = "versions"
    try:
        from vllm_gaudi.cli.check.versions import check_versions

        versions = list(check_versions())
        yield from versions
        if any(result.name == "vllm" and result.status == "FAIL" for result in versions):
            return

        stage = "flags"
        from vllm_gaudi.cli.arguments import parse_serve_flags, read_serve_flags
        from vllm_gaudi.plugin.platform.review.whole import review_all

        review = review_all(parse_serve_flags(serve_flags, DEFAULT_MODEL))
        yield from (Result("settings", "FAIL", obstacle) for obstacle in review.obstacles)
        yield from (Result("settings", "warn", note) for note in review.notes)
        if review.obstacles:
            return
        if not review.notes:
            yield Result("settings", "ok", "all are valid, and none is ignored")
        engine_args, adapters = read_serve_flags(serve_flags, DEFAULT_MODEL)
        if engine_args.load_format == "dummy":
            raise StartupError("A check compares with the checkpoint, so it cannot take --load-format dummy.")

        stage = "model"
        model = engine_args.create_model_config()
        if text:
            stage = "perplexity"
            from vllm_gaudi.cli.check.perplexity import Perplexity

            yield from Perplexity(text.content, model).measure(engine_args, text.reference)
            return
        if load:
            stage = "speed"
            from vllm_gaudi.cli.made_up_steps import require_steps_of_a_load

            require_steps_of_a_load(model, bool(engine_args.speculative_config), load)

        stage = "device"
        progress("Running the kernels")
        yield from in_own_process(_device_checks)

        stage = "model"
        from vllm_gaudi.cli.check.engine import start_engine
        from vllm_gaudi.cli.check.pooling import PoolingCheck
        from vllm_gaudi.cli.check.serving import ServingCheck
        from vllm_gaudi.cli.check.speech import SpeechCheck

        progress(f"Loading and warming up {engine_args.model}")
        engine = start_engine(engine_args)
        generating = SpeechCheck if model.is_encoder_decoder else ServingCheck
        serving = (PoolingCheck if model.runner_type == "pooling" else generating)(engine)
        try:
            yield Result("model", "ok", f"{engine_args.model} in {serving.config.model_config.dtype}")
            stage = "reference"
            progress("Loading the reference on the CPU")
            serving.load_reference()
            stage = "serving"
            yield from serving.scenarios()
            yield from serving.adapters(adapters)
            yield from serving.aftermath()
        finally:
            serving.close()

        if load:
            stage = "speed"
            from vllm_gaudi.cli.check.speed import check_speed

            progress(f"Timing the steps of {load}")
            yield from check_speed(read_serve_flags(serve_flags, DEFAULT_MODEL)[0], load)
    except Exception as error:
        yield failure(stage, error)


def _device_checks() -> list[Result]:
    from vllm_gaudi.cli.check.kernels import check_kernels
    from vllm_gaudi.cli.check.packed_kernels import check_packed_kernels
    from vllm_gaudi.cli.check.paths import check_paths
    from vllm_gaudi.cli.check.precision import check_precision
    from vllm_gaudi.config.settings import current_settings
    from vllm_gaudi.device.card import Card
    from vllm_gaudi.device.choose import open_device

    device = open_device(current_settings())
    name = device.generation if isinstance(device, Card) else "the CPU"
    found = Result("device", "ok", f"{name}, {device.memory()[1] / 2**30:.0f} GiB")
    return [
        found,
        *check_kernels(device),
        *check_precision(device),
        *check_packed_kernels(device),
        *check_paths(device),
    ]
