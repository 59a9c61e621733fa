import pytest

from vllm_gaudi.plugin.frontend.grammar_tokens import named_token_ids


@pytest.mark.parametrize(
    ("rules", "named"),
    [
        ('root ::= "a"{500} Token(7, 999)', {7, 999}),
        ("root ::= rule_400 ExcludeToken(999)\nrule_400 ::= [0-9]", {999}),
        ('root ::= "Token(999)" ["] Token(1)', {1}),
    ],
)
def test_only_token_ids_are_found(rules, named):
    import xgrammar

    assert set(named_token_ids(str(xgrammar.Grammar.from_ebnf(rules)))) == named
