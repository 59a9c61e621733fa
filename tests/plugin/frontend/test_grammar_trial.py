"""The trial and the guard, on the real libraries."""

import asyncio
import itertools
from unittest import mock

import pytest
import torch

from tests.support.devices import DEVICES
from tests.support.models import VOCABULARY, tiny
from tests.support.processes import isolated


def run(scenario):
    return isolated(DEVICES[0], scenario, tiny("llama")[0])


def open_trials(folder, library="auto"):
    from vllm.config import StructuredOutputsConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.tokenizers import cached_tokenizer_from_config

    from vllm_gaudi.plugin.frontend.grammar_trial import GrammarTrials

    arguments = EngineArgs(folder, dtype="float32", structured_outputs_config=StructuredOutputsConfig(backend=library))
    config = arguments.create_engine_config()
    return GrammarTrials(config, cached_tokenizer_from_config(config.model_config))


def runaway(folder):
    from vllm.exceptions import VLLMValidationError
    from vllm.sampling_params import StructuredOutputsParams

    from vllm_gaudi.plugin.frontend import grammar_trial

    trials = open_trials(folder, "outlines")
    trials.check(StructuredOutputsParams(regex="a"))
    grammar_trial.SECONDS = 2

    async def race():
        slow = asyncio.create_task(trials.check_async(StructuredOutputsParams(regex="[ab]*a[ab]{40}")))
        await asyncio.sleep(0)
        await trials.check_async(StructuredOutputsParams(regex="a"))
        assert not slow.done()
        with pytest.raises(VLLMValidationError, match="more than 2 seconds"):
            await slow

    asyncio.run(race())
    return True


def test_a_grammar_that_runs_away_is_refused_while_others_pass():
    assert run(runaway)


def repeated(folder):
    from vllm.exceptions import VLLMValidationError
    from vllm.sampling_params import StructuredOutputsParams

    from vllm_gaudi.plugin.frontend import grammar_trial

    trials = open_trials(folder)
    trials.check(StructuredOutputsParams(regex="a"))
    with mock.patch.object(grammar_trial, "run_disposably", wraps=grammar_trial.run_disposably) as forks:
        for _ in range(3):
            tried = trials.check(StructuredOutputsParams(choice=["a", "b"]))
            assert trials.check(tried) is tried
            with pytest.raises(VLLMValidationError, match="no token can follow"):
                trials.check(StructuredOutputsParams(grammar="root ::= root"))
    return forks.call_count, tried._backend


def test_each_grammar_is_tried_once():
    assert run(repeated) == (2, "xgrammar")


def faults():
    from vllm_gaudi.plugin.frontend import guarded_grammar

    def reason(token=0, offered=1, **behaviour):
        library = mock.Mock(spec=["fill_bitmask", "accept_tokens"])
        library.fill_bitmask.side_effect = lambda mask, row: mask[row].fill_(offered)
        library.configure_mock(**behaviour)
        reasons = []
        grammar = guarded_grammar.GuardedGrammar(library, VOCABULARY, reasons.append)
        bitmask = torch.zeros(1, VOCABULARY // 32, dtype=torch.int32)
        grammar.fill_bitmask(bitmask, 0)
        assert bitmask.any()
        return bool(grammar.accept_tokens("id", [token])), "".join(reasons).removeprefix(guarded_grammar.FAULT)

    rejects = {"accept_tokens.return_value": False}
    outcomes = [reason(), reason(offered=0), reason(**rejects), reason(token=1, **rejects)]
    outcomes.append(reason(**{"fill_bitmask.side_effect": RuntimeError("too deep")}))
    outcomes.append(reason(ll_matcher=mock.Mock(get_error=lambda: "out of fuel\nin rule x")))
    with mock.patch.object(guarded_grammar.time, "thread_time", itertools.count(step=3).__next__):
        outcomes.append(reason())
    return outcomes


def test_a_grammars_fault_ends_its_request_with_a_reason():
    assert isolated(DEVICES[0], faults) == [
        (True, ""),
        (False, "no token can follow"),
        (False, "it rejected a token that it had offered"),
        (False, ""),  # a token outside the mask is no fault of the grammar's
        (False, "too deep"),
        (False, "out of fuel"),
        (False, "matching it takes too long"),
    ]


def after_a_failed_fork(folder):
    from vllm.sampling_params import StructuredOutputsParams

    trials = open_trials(folder)
    with mock.patch("os.fork", side_effect=BlockingIOError), pytest.raises(BlockingIOError):
        trials.check(StructuredOutputsParams(regex="a"))
    return trials.check(StructuredOutputsParams(regex="a")).regex


def test_a_trial_that_could_not_run_is_not_held_against_its_grammar():
    assert run(after_a_failed_fork) == "a"
