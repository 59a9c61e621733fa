"""Turns the command line into a printed plan. torch and vLLM are imported late, once their environment is set."""

import importlib.util
import os
from typing import TYPE_CHECKING, TextIO

from vllm_gaudi.cli.load import Load
from vllm_gaudi.cli.plan.report import Report
from vllm_gaudi.cli.plan.speed_report import SpeedReport, StepReport
from vllm_gaudi.config.lazy_mode import typed_lazy_mode
from vllm_gaudi.errors import NO_VLLM, StartupError

if TYPE_CHECKING:
    from vllm_gaudi.cli.plan.start import Start

CARD_GIB = {"gaudi2": 96, "gaudi3": 128}
_BAD_REQUEST = 2  # as argparse has it
_NO_VERDICT = 3


def plan(
    serve_flags: list[str], card: str, memory_gib: float | None, load: Load | None, as_json: bool, output: TextIO
) -> int:
    os.environ["VLLM_GAUDI_DEVICE"] = "cpu"  # so that this plugin has the platform, and no card is looked for
    report = Report(card, int((memory_gib or CARD_GIB[card]) * 2**30))
    if importlib.util.find_spec("vllm") is None:
        _refuse(report, [NO_VLLM])
    else:
        _fill(report, serve_flags, load)
    print(report.as_json() if as_json else report.as_text(), file=output)
    if report.served is None:
        return _NO_VERDICT
    if not report.fits:
        return 1
    return _BAD_REQUEST if report.speed.why_no_estimate else 0


def _refuse(report: Report, obstacles: list[str]) -> None:
    report.obstacles = obstacles
    report.reason = " ".join(obstacles)


def _fill(report: Report, serve_flags: list[str], load: Load | None) -> None:
    from vllm.engine.arg_utils import AsyncEngineArgs

    from vllm_gaudi.cli.arguments import parse_serve_flags
    from vllm_gaudi.cli.plan.alternatives import alternatives, more_cache
    from vllm_gaudi.cli.plan.card import CardModel
    from vllm_gaudi.cli.plan.start import config_without_weights, leave_this_machines_device, plan_start
    from vllm_gaudi.cli.plan.worker import PlanError
    from vllm_gaudi.plugin.platform.review.obstacles import obstacles_in
    from vllm_gaudi.plugin.platform.review.whole import review_all

    card = CardModel(report.card, report.card_bytes)
    leave_this_machines_device()
    try:
        args = parse_serve_flags(serve_flags)
    except StartupError as error:
        return _refuse(report, [" ".join(str(error).split())])
    obstacles, report.notes = review_all(args, config_without_weights)
    if obstacles:
        return _refuse(report, obstacles)
    engine_args = AsyncEngineArgs.from_cli_args(args)
    try:
        start = plan_start(engine_args, card)
    except PlanError as error:
        report.served = report.fits = None
        report.reason = " ".join(str(error).split())
        return
    except Exception as error:
        return _refuse(report, [obstacle.line for obstacle in obstacles_in(error, engine_args)])
    report.served = True
    report.fits = start.lack is None
    report.reason = start.lack or ""
    if load:
        report.speed = _speed(start, load, bool(engine_args.enforce_eager) and not typed_lazy_mode())
    report.replicas = engine_args.data_parallel_size
    report.cards = start.config.parallel_config.world_size
    report.max_model_len = start.config.model_config.max_model_len
    report.accounts = start.accounts
    if report.fits:
        report.kv_cache_tokens = start.kv_cache_tokens
        report.snapshots = start.snapshots
        report.shapes = start.shapes
        report.alternatives = more_cache(engine_args, start, card)
    else:
        report.alternatives = alternatives(engine_args, start, card)


def _speed(start: "Start", load: Load, is_eager: bool) -> SpeedReport:
    from vllm_gaudi.cli.plan.speed.estimate import estimate, warmup_minutes
    from vllm_gaudi.cli.plan.speed.rates import PUBLISHED_OVER_ESTIMATED

    if start.lack:
        return SpeedReport(why_no_estimate="It must fit first.")
    if is_eager:
        return SpeedReport(why_no_estimate="It is made for compiled graphs, so leave --enforce-eager out.")
    try:
        estimated = estimate(start.workers, load)
        minutes = warmup_minutes(start.workers)
    except StartupError as refusal:
        return SpeedReport(why_no_estimate=str(refusal))
    except Exception as error:
        return SpeedReport(why_no_estimate=" ".join(f"It failed with {type(error).__name__}: {error}".split()))
    speed = estimated.speed()
    steps = [
        StepReport(
            step=str(each.step),
            milliseconds=round(1e3 * each.seconds(), 2),
            bound_by=each.slowest.bound,
            launches=each.slowest.launches,
            least_milliseconds=round(1e3 * each.least_seconds, 2),
        )
        for each in (estimated.decode, estimated.mixed)
    ]
    return SpeedReport(
        load=str(load),
        running=estimated.schedule.running,
        tokens_per_second=round(speed.tokens_per_second, 1),
        time_to_first_token_ms=round(1e3 * speed.seconds_to_first_token, 2),
        time_per_token_ms=round(1e3 * speed.seconds_per_token, 2),
        warmup_minutes=round(minutes, 1),
        published_over_estimated=PUBLISHED_OVER_ESTIMATED,
        steps=steps,
    )
