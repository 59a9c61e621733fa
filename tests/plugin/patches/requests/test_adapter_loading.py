"""The offline engine. tests/end_to_end/test_lora.py has the server's side."""

import shutil

import pytest

from tests.support.adapters import mixed_adapters
from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import EAGER, PROMPTS, assert_answers, generate, open_llm
from tests.support.processes import isolated


def scenario(folder, first, second, own, **options):
    from vllm.exceptions import VLLMValidationError
    from vllm.lora.request import LoRARequest

    llm = open_llm(folder, enable_lora=True, max_cpu_loras=2, **options)
    engine = llm.llm_engine
    with pytest.raises(VLLMValidationError, match="The LoRA adapter 'a' cannot be used"):
        generate(llm, adapters=LoRARequest("a", 1, own))

    answers = []
    for source, asked in (
        (first, LoRARequest("a", 1, own)),
        (second, LoRARequest("a", 1, own)),  # it is not read again
        (second, LoRARequest("a", 1, own, load_inplace=True)),
        (second, LoRARequest("a", 1, first)),  # the same number for another path
    ):
        shutil.copytree(source, own, dirs_exist_ok=True)
        answers.append(generate(llm, PROMPTS[5:6], asked, logprobs=0))

    assert engine.add_lora(LoRARequest("b", 2, second))
    assert (engine.list_loras(), engine.pin_lora(2), engine.pin_lora(3)) == ({1, 2}, True, False)
    assert (engine.remove_lora(2), engine.remove_lora(2), engine.list_loras()) == (True, False, {1})
    assert llm.collective_rpc("adapters_held") == [1]

    assert engine.pin_lora(1)
    for number in range(3, 8):
        generate(llm, PROMPTS[:1], LoRARequest("c", number, second))
    assert engine.list_loras() == {1, 6, 7}
    return answers


def test_adapters_are_read_before_a_request_is_admitted(tmp_path):
    folder, base = tiny("llama")
    first, second = mixed_adapters(base)[:2]
    answers = isolated(DEVICES[0], scenario, folder, first[0], second[0], str(tmp_path), **EAGER)
    for (_, judge), each in zip((first, first, second, first), answers, strict=True):
        assert_answers(judge, each)


def with_events(folder, adapter, **options):
    from vllm.config import KVEventsConfig
    from vllm.lora.request import LoRARequest

    events = KVEventsConfig(enable_kv_cache_events=True, publisher="zmq", endpoint="inproc://events")
    llm = open_llm(folder, enable_lora=True, kv_events_config=events, **options)
    return generate(llm, PROMPTS[5:6], LoRARequest("a", 1, adapter), logprobs=0)


def test_an_adapters_blocks_can_be_published_as_events():
    folder, base = tiny("llama")
    adapter, judge = mixed_adapters(base)[0]
    assert_answers(judge, isolated(DEVICES[0], with_events, folder, adapter, **EAGER))


def without_lora(folder, adapter, **options):
    from vllm.exceptions import VLLMValidationError
    from vllm.lora.request import LoRARequest

    with pytest.raises(VLLMValidationError, match=r"(?i)lora") as refusal:
        generate(open_llm(folder, **options), adapters=LoRARequest("a", 1, adapter))
    return str(refusal.value)


def test_an_engine_without_lora_refuses_an_adapter():
    folder, base = tiny("llama")
    assert "--enable-lora" in isolated(DEVICES[0], without_lora, folder, mixed_adapters(base)[0][0], **EAGER)
