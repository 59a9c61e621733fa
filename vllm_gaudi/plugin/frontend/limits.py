"""How large a request may be, and the checks that need no more than its plain content."""

import json
import re
from collections.abc import Mapping
from typing import Any

from vllm_gaudi.plugin.frontend.refusal import refusal

MAX_BODY_BYTES = 32 * 2**20
MAX_NESTING = 128
MAX_SEQUENCES = 16384  # prompts times n
MAX_GRAMMAR_BYTES = 2**20
MAX_LENGTH_PENALTY = 40  # a length of 2**24 to this power is still a float
MAX_ENTRIES = {"stop": 1024, "bad_words": 4096, "stop_token_ids": 4096}
MAX_CHARACTERS = {"stop": 2**17, "bad_words": 2**17}

TOO_DEEP = f"may nest at most {MAX_NESTING} levels deep"
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTAINERS = (dict, list, tuple)


def check_content(name: str, value: Any) -> None:
    """Refuses deep nesting, which overflows stacks, and text that UTF-8 cannot carry."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if any(_SURROGATE.search(item) for item in level if isinstance(item, str) and not item.isascii()):
            raise refusal(name, "holds a lone surrogate, which is not valid Unicode")
        containers = [item for item in level if isinstance(item, _CONTAINERS)]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container)
            if isinstance(container, dict):
                level.extend(container.values())
    raise refusal(name, TOO_DEEP)


def check_json_text(name: str, text: str | bytes) -> Any:
    """Returns the checked value, or None for what is not JSON: vLLM has its own words for that."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise refusal(name, TOO_DEEP) from None
    except ValueError:
        return None
    if not isinstance(value, dict):
        check_content(name, value)
        return value
    check_content(name, list(value))
    for field, content in value.items():
        check_content(field if name == "body" else name, content)
    return value


def check_lists(fields: Mapping[str, Any]) -> None:
    """These lists are tokenized on the event loop, or searched at every step."""
    for name, most in MAX_ENTRIES.items():
        entries = fields.get(name)
        if isinstance(entries, list) and len(entries) > most:
            raise refusal(name, f"may hold at most {most} entries")
    for name, most in MAX_CHARACTERS.items():
        entries = fields.get(name)
        texts = entries if isinstance(entries, list) else [entries]
        if sum(len(text) for text in texts if isinstance(text, str)) > most:
            raise refusal(name, f"may hold at most {most} characters in all")
