"""What a request with many prompts costs, in counts. `make bench` has its times."""

import asyncio
import itertools
from unittest import mock

from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import EAGER, SMALL
from tests.support.processes import isolated

PROMPTS = 400
WORDS = ["a", "b", "c"]


async def admit_and_abort(folder):
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine import EngineCoreRequestType
    from vllm.v1.engine.async_llm import AsyncLLM

    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(folder, enforce_eager=True, **SMALL))
    await engine.get_supported_tasks()
    tokenizer = engine.input_processor.tokenizer

    async def ask(number, **options):
        params = SamplingParams(max_tokens=100, ignore_eos=True, **options)
        async for _ in engine.generate({"type": "token", "prompt_token_ids": [1]}, params, str(number)):
            pass

    with (
        mock.patch.object(type(tokenizer), "encode", autospec=True, side_effect=type(tokenizer).encode) as encode,
        mock.patch.object(engine.engine_core, "_send_input", wraps=engine.engine_core._send_input) as send,
    ):
        tasks = [asyncio.create_task(ask(number)) for number in range(PROMPTS)]
        tasks += [asyncio.create_task(ask(-1 - number, bad_words=WORDS)) for number in range(10)]
        sent_by_turn = [0]
        while sent_by_turn[-1] < len(tasks):
            await asyncio.sleep(0)
            sent_by_turn.append(send.call_count)
        await asyncio.sleep(0.1)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.sleep(0.1)
    aborts = [len(call.args[1]) for call in send.call_args_list if call.args[0] is EngineCoreRequestType.ABORT]
    engine.shutdown()
    return max(later - earlier for earlier, later in itertools.pairwise(sent_by_turn)), encode.call_count, aborts


def run(folder, **options):
    return asyncio.run(admit_and_abort(folder))


def test_prompts_are_admitted_in_turns_tokenize_their_words_once_and_are_aborted_together():
    most_in_a_turn, encodings, aborts = isolated(DEVICES[0], run, tiny("llama")[0], **EAGER)
    assert most_in_a_turn <= 16
    assert encodings == 2 * len(WORDS)  # with and without a space before it
    assert len(aborts) == 1
    assert aborts[0] > PROMPTS / 2
