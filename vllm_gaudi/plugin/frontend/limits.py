"""Defines how large a request may be, and the checks that need no more than its plain content."""

import json
import re
from collections.abc import Mapping

from vllm_gaudi.plugin.frontend.refusal import refusal

MAX_BODY_BYTES = 32 * 2**20
MAX_VALUES = 2**21  # in a JSON text
MAX_STRINGS = 2**18
MAX_CONTAINERS = 2**17
MAX_NESTING = 128
MAX_SEQUENCES = 16384  # prompts times n
MAX_CHOICES = 2048
MAX_COPIED_BYTES = 32 * 2**20  # of the options, of which each sequence gets a copy
MAX_COPIED_TOKENS = 2**23  # of the prompt, of which each choice gets a copy
MAX_TOKENIZED_CHARACTERS = 2**23
MAX_CHARACTERS_OF_ANY_LENGTH = 2**22  # where all tokens are kept, as on /tokenize
MAX_FETCHED_BYTES = 64 * 2**20
MAX_FETCHED_BYTES_OF_CHAT = 256 * 2**20
MAX_PIXELS_OF_CHAT = 2**29
MAX_VIDEO_PIXELS = 2**35  # all of which are decoded, though few frames are kept
MAX_ENLARGED_PIXELS = 2**20  # of an image that a request has the processor enlarge
MAX_AUDIO_SAMPLES = 2**26  # of a file in all its channels, and of a chat in all its clips
MAX_AUDIO_RATE = 768_000  # the time to resample grows with it, however short the file is
MAX_MESSAGES = 16384
MAX_BYTES_FOR_TOKEN_STRINGS = 2**20  # of a body that asks for `return_token_strs`
MAX_GRAMMAR_BYTES = 2**20
MAX_LENGTH_PENALTY = 40  # a length of 2**24 to this power is still a float
MAX_NAME_CHARACTERS = 4096
MAX_ENTRIES = {"stop": 1024, "bad_words": 4096, "stop_token_ids": 4096, "allowed_token_ids": 300_000}
MAX_CHARACTERS = {"stop": 2**17, "bad_words": 2**17}

TOO_DEEP = f"may nest at most {MAX_NESTING} levels deep"

_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTAINERS = (dict, list, tuple)
_SCALARS = {int, float, bool, type(None)}


def check_content(name: str, value: object) -> None:
    """Refuses deep nesting, which overflows stacks, and text that UTF-8 cannot carry."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if _SCALARS.issuperset(map(type, level)):  # which spares a long list of ids the loops below
            return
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


def check_json_text(name: str, text: str) -> object:
    """Returns the checked value, or None for what is not JSON: vLLM has its own words for that."""
    _count_values(name, text)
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
        check_content(field[:100] if name == "body" else name, content)
    return value


def _count_values(name: str, text: str) -> None:
    """It counts without parsing, during which no other thread could run."""
    if len(text) <= MAX_CONTAINERS:
        return
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    if unescaped.count('"') > 2 * MAX_STRINGS:
        raise refusal(name, f"may hold at most {MAX_STRINGS} strings")
    structure = "".join(unescaped.split('"')[::2])
    if structure.count("[") + structure.count("{") > MAX_CONTAINERS:
        raise refusal(name, f"may hold at most {MAX_CONTAINERS} lists and objects")
    if structure.count(",") >= MAX_VALUES:
        raise refusal(name, f"may hold at most {MAX_VALUES} values")


def check_lists(fields: Mapping[str, object]) -> None:
    """These lists are tokenized, copied for each sequence, or searched at every step."""
    for name, most in MAX_ENTRIES.items():
        entries = fields.get(name)
        if isinstance(entries, list) and len(entries) > most:
            raise refusal(name, f"may hold at most {most} entries")
    for name, most in MAX_CHARACTERS.items():
        entries = fields.get(name)
        texts = entries if isinstance(entries, list) else [entries]
        if sum(len(text) for text in texts if isinstance(text, str)) > most:
            raise refusal(name, f"may hold at most {most} characters in all")


def check_name(field: str, name: object) -> None:
    """A name goes into log lines, headers and metrics."""
    if isinstance(name, str) and not (len(name) <= MAX_NAME_CHARACTERS and name.isprintable()):
        raise refusal(field, f"may have at most {MAX_NAME_CHARACTERS} characters, and no line break or control code")
