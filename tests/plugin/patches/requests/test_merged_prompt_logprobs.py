def scenario():
    from vllm.outputs import CompletionOutput, RequestOutput

    from vllm_gaudi.plugin.patches.patch import install
    from vllm_gaudi.plugin.patches.requests import merged_prompt_logprobs

    def output(choice, prompt_logprobs):
        return RequestOutput("0", "", [1], prompt_logprobs, [CompletionOutput(choice, "", [2], None, None)], False)

    install(merged_prompt_logprobs)
    waiting = output(0, [])
    waiting.add(output(1, [None]), aggregate=True)
    waiting.add(output(0, []), aggregate=True)
    return waiting.prompt_logprobs, [choice.token_ids for choice in waiting.outputs]


def test_a_choice_that_starts_later_keeps_its_prompts_logprobs(in_vllm):
    assert in_vllm(scenario) == ([None], [[2, 2], [2]])
