"""Finds the token ids that an xgrammar grammar names.

xgrammar indexes its tables with them unchecked. One past the vocabulary corrupts memory, often without a crash at
first, so a trial cannot be relied on to show it.
"""

import re

_LITERAL_OR_COUNT = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\{[^}]*\}')
_TOKEN_CALL = re.compile(r"Token\w*\(")
_NUMBER = re.compile(r"(?<![\w.-])-?\d+\b")


def named_token_ids(printed: str) -> list[int]:
    """`printed` is the grammar as xgrammar prints it, whatever form it was given in."""
    rules = _LITERAL_OR_COUNT.sub("", printed).split("::=")
    return [int(number) for rule in rules if _TOKEN_CALL.search(rule) for number in _NUMBER.findall(rule)]
