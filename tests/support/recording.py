"""The stand-in's record of an engine's decode steps."""

from tests.support.devices import load_bridge
from tests.support.offline import PROMPTS, open_llm


def record_decoding(folder, requests, max_tokens, steps, **options):
    """The events, and each request's first tokens. `requests` are their sampling options."""
    from vllm import SamplingParams

    engine = open_llm(folder, **options).llm_engine
    for number, each in enumerate(requests):
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **each)
        engine.add_request(str(number), {"prompt_token_ids": PROMPTS[number]}, params)
    for _ in range(5):
        engine.step()
    with load_bridge()._compile.recording() as record:
        for _ in range(steps):
            outputs = engine.step()
    engine.collective_rpc("compiled")  # for the stand-in's findings
    return record.events, {output.request_id: list(output.outputs[0].token_ids[:steps]) for output in outputs}
