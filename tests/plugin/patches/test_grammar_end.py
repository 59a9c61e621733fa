from types import SimpleNamespace


def scenario():
    from vllm.v1.core.sched import scheduler

    from vllm_gaudi.plugin.patches import grammar_end

    scheduler.check_stop = lambda request, max_model_len: False
    grammar_end.apply()
    grammar_end.apply()

    def outcome(has_grammar, token):
        params = SimpleNamespace(all_stop_token_ids={9})
        request = SimpleNamespace(use_structured_output=has_grammar, output_token_ids=[token], sampling_params=params)
        return scheduler.check_stop(request, 100) and request.status.name

    return [outcome(True, 9), outcome(True, 1), outcome(False, 9)]


def test_only_a_grammars_stop_token_overrides_the_options(in_vllm):
    assert in_vllm(scenario) == ["FINISHED_STOPPED", False, False]
