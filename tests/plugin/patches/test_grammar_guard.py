from types import SimpleNamespace


class Request:
    stop_reason = None


def scenario():
    from vllm.v1.structured_output import StructuredOutputManager

    from vllm_gaudi.plugin.patches import grammar_guard

    def fails(self, request):
        raise RuntimeError("timed out")

    StructuredOutputManager._create_grammar = fails
    grammar_guard.apply()
    grammar_guard.apply()
    manager = SimpleNamespace(vllm_config=SimpleNamespace(model_config=SimpleNamespace(get_vocab_size=lambda: 8)))
    request = Request()
    grammar = StructuredOutputManager._create_grammar(manager, request)
    return grammar.accept_tokens("id", [1]), request.stop_reason


def test_a_failure_to_compile_ends_the_request_with_its_reason(in_vllm):
    assert in_vllm(scenario) == (False, "The grammar cannot go on: timed out")
