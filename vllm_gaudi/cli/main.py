"""The `vllm-gaudi` command."""

import argparse
import dataclasses
import importlib.util
import json
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata

from vllm_gaudi.cli.check.results import HEADER, Result, failure

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NO_VLLM = (
    "vLLM is not installed. On Gaudi, run `make install` in a clone of vllm-gaudi; "
    "without a card, install this package with its extra, as vllm-gaudi[vllm]."
)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="vllm-gaudi")
    parser.add_argument("--version", action="version", version=f"%(prog)s {metadata.version('vllm-gaudi')}")
    check = parser.add_subparsers(dest="command", required=True).add_parser(
        "check",
        usage="vllm-gaudi check [MODEL] [--json] [flags of vllm serve]",
        help="test this machine's device against the CPU",
        description=f"Checks versions, fused kernels and MODEL (default {DEFAULT_MODEL}) against a CPU reference.",
        allow_abbrev=False,
    )
    check.add_argument("--json", action="store_true", help="print one JSON document, for bug reports")
    own, serve_flags = parser.parse_known_args(argv)

    if importlib.util.find_spec("vllm") is None:
        print(json.dumps(_report([Result("vllm", "FAIL", _NO_VLLM)])) if own.json else _NO_VLLM)
        return 1

    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    for name, value in (("VLLM_HOST_IP", "127.0.0.1"), ("VLLM_NO_USAGE_STATS", "1"), ("HF_HUB_VERBOSITY", "error")):
        os.environ.setdefault(name, value)
    # Only the report goes to standard output; whatever vLLM and its workers print goes to standard error.
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as report:
        os.dup2(2, 1)
        table = sys.stderr if own.json else report
        print(HEADER, file=table, flush=True)
        results = []
        for result in _checks(serve_flags):
            results.append(result)
            print(result.line(), file=table, flush=True)
        failed = [result.name for result in results if result.status == "FAIL"]
        print(f"\nFailed: {', '.join(failed)}." if failed else "\nAll checks passed.", file=table, flush=True)
        if own.json:
            print(json.dumps(_report(results), indent=2), file=report)
    return 1 if failed else 0


def _report(results: list[Result]) -> dict[str, object]:
    is_ok = all(result.status != "FAIL" for result in results)
    return {"ok": is_ok, "checks": [*map(dataclasses.asdict, results)]}


def _checks(serve_flags: list[str]) -> Iterator[Result]:
    stage = "versions"
    try:
        from vllm_gaudi.cli.check.versions import check_versions

        versions = list(check_versions())
        yield from versions
        if any(result.name == "vllm" and result.status == "FAIL" for result in versions):
            return

        stage = "settings"
        from vllm_gaudi.config.review import review
        from vllm_gaudi.config.settings import current_settings

        warnings = review(current_settings())
        yield Result(stage, "warn" if warnings else "ok", " ".join(warnings) or "all are valid, and none is ignored")

        stage = "flags"
        from vllm_gaudi.cli.check.arguments import read_serve_flags

        engine_args, adapters = read_serve_flags(serve_flags, DEFAULT_MODEL)

        stage = "model"
        engine_args.create_model_config()  # an unknown model fails here, before the kernels take their minutes

        stage = "device"
        _progress("Running the kernels")
        # In a process of its own, which frees the card again for the engine.
        method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            yield from pool.submit(_device_checks).result()

        stage = "model"
        from vllm_gaudi.cli.check.engine import start_engine
        from vllm_gaudi.cli.check.pooling import PoolingCheck
        from vllm_gaudi.cli.check.serving import ServingCheck

        _progress(f"Loading and warming up {engine_args.model}")
        engine = start_engine(engine_args)
        serving = (PoolingCheck if engine.model_config.runner_type == "pooling" else ServingCheck)(engine)
        try:
            yield Result("model", "ok", f"{engine_args.model} in {serving.config.model_config.dtype}")
            stage = "reference"
            _progress("Loading the reference on the CPU")
            serving.load_reference()
            stage = "serving"
            yield from serving.scenarios()
            yield from serving.adapters(adapters)
            yield from serving.aftermath()
        finally:
            serving.close()
    except Exception as error:
        yield failure(stage, error)


def _device_checks() -> list[Result]:
    from vllm_gaudi.cli.check.kernels import check_kernels
    from vllm_gaudi.cli.check.packed_kernels import check_packed_kernels
    from vllm_gaudi.config.settings import current_settings
    from vllm_gaudi.device.card import Card
    from vllm_gaudi.device.choose import open_device

    device = open_device(current_settings())
    name = device.generation if isinstance(device, Card) else "the CPU"
    found = Result("device", "ok", f"{name}, {device.memory()[1] / 2**30:.0f} GiB")
    return [found, *check_kernels(device), *check_packed_kernels(device)]


def _progress(message: str) -> None:
    print(f"... {message}", file=sys.stderr, flush=True)
