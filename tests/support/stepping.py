"""Steps a real engine by hand, so that each request arrives at a chosen step. This runs in a child process."""

from typing import NamedTuple

from tests.support.offline import COUNT


class Job(NamedTuple):
    step: int
    prompt: dict
    count: int = COUNT
    priority: int = 0
    adapter: str | None = None


def run_jobs(llm, jobs, most_steps=2000):
    """(prompt, tokens, their logprobs) of each job's first choice."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    engine = llm.llm_engine
    adapters = [job.adapter for job in jobs]
    results = {}
    for step in range(most_steps):
        for number, job in enumerate(jobs):
            if job.step == step:
                params = SamplingParams(temperature=0, max_tokens=job.count, ignore_eos=True, logprobs=0)
                adapter = job.adapter and LoRARequest(job.adapter, 1 + adapters.index(job.adapter), job.adapter)
                engine.add_request(str(number), job.prompt, params, 1.0, adapter, priority=job.priority)
        if engine.has_unfinished_requests():
            results.update((int(result.request_id), result) for result in engine.step() if result.finished)
        if len(results) == len(jobs):
            return [read_result(results[number]) for number in range(len(jobs))]
    raise AssertionError(f"only the jobs {sorted(results)} have finished")


def read_result(result):
    output = result.outputs[0]
    values = [report[token].logprob for token, report in zip(output.token_ids, output.logprobs, strict=True)]
    return list(result.prompt_token_ids), list(output.token_ids), values
