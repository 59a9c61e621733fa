"""Reads a message of GPT-OSS whose header the model has abandoned and begun again.

Harmony's parser takes the two for one. Both versions then garble the tool's name, lose the call or answer with a 500.
"""

from openai_harmony import HarmonyEncoding, HarmonyError, StreamableParser, StreamState
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding

from vllm_gaudi.plugin.patches.patch import Original, patch

_OPENING = "<|start|>assistant"
_MESSAGE = "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")


class WholeHeaders:
    """It stands for the parser, and hands it each header only once that is whole."""

    def __init__(self, parser: StreamableParser, encoding: HarmonyEncoding) -> None:
        self._parser = parser
        self._encoding = encoding
        (self._message_token,) = self._encode(_MESSAGE)
        self._end_tokens = self._encode("".join(_ENDS))
        self._header: list[int] | None = []  # None within a message's content

    def __getattr__(self, name: str) -> object:
        return getattr(self._parser, name)

    def process(self, token: int) -> None:
        if self._header is None:
            self._parser.process(token)
            self._header = [] if token in self._end_tokens else None
        elif token != self._message_token:
            self._header.append(token)
        else:
            header = _meant_header(self._encoding.decode(self._header))
            self._header = None
            try:
                self._open_message(header)
            except HarmonyError:  # it means nothing, so the content is taken for the answer
                self._open_message("<|channel|>final")

    def process_eos(self) -> None:
        if self._header:
            raise HarmonyError("The output ends within a header.")
        self._parser.process_eos()

    def _open_message(self, header: str) -> None:
        opening = _OPENING if self._parser.state == StreamState.EXPECT_START else ""  # the first is in the prompt
        for token in self._encode(opening + header + _MESSAGE):
            self._parser.process(token)

    def _encode(self, text: str) -> list[int]:
        return self._encoding.encode(text, allowed_special="all")


def _meant_header(text: str) -> str:
    """Of several attempts it is the last that names a recipient, or else the last."""
    for end in _ENDS:
        text = text.replace(end, "")
    attempts = text.split(_OPENING)
    return next((attempt for attempt in reversed(attempts) if "to=" in attempt), attempts[-1])


@patch("vllm.parser.harmony:get_streamable_parser_for_assistant")
def create_parser(original: Original) -> WholeHeaders:
    return WholeHeaders(original(), get_encoding())
