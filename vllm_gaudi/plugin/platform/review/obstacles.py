"""Turns an error into obstacles, each with a way around it."""

import re
from typing import TYPE_CHECKING, NamedTuple

from pydantic import ValidationError
from vllm.exceptions import VLLMValidationError

from vllm_gaudi.errors import StartupError, Unsupported
from vllm_gaudi.plugin.platform.review.words import FLAG, VARIABLE, Named, meant_by_vllm, named_in, typed, variables_in
from vllm_gaudi.plugin.platform.start_failure import describe

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs

_NAME = f"(?:{FLAG}|{VARIABLE})"
_NAMES_IN_BRACKETS = re.compile(rf" \({_NAME}(?:, {_NAME})*\)")
_WAY_AROUND = re.compile(r" \(((?:pass|set|name|use|leave) [^()]*)\)$")
_ANOTHER_MODEL = "See docs/supported.md for the models that are served."
_REFUSALS_OF_VLLM = (ValueError, AssertionError, NotImplementedError)


class Obstacle(NamedTuple):
    line: str
    named: Named


class Refused(StartupError, ValueError):
    """Its arguments are the obstacles' lines."""

    def __str__(self) -> str:
        if len(self.args) == 1:
            return self.args[0]
        return "\n- ".join((f"{len(self.args)} things stand in the way of a start:", *self.args))


def is_refusal(error: Exception) -> bool:
    return isinstance(error, StartupError | ValidationError | VLLMValidationError) or type(error) in _REFUSALS_OF_VLLM


def obstacles_in(error: Exception, flags: "EngineArgs", culprit: str | None = None) -> list[Obstacle]:
    """The `culprit` is the field behind an error of vLLM's that names none."""
    if isinstance(error, Unsupported):
        return [_of_feature(feature, flags) for feature in error.args]
    if isinstance(error, StartupError):
        return [_of_our_message(str(error), flags)]
    return [_of_vllms_message(message, flags, culprit) for message in messages_of(error)]


def messages_of(error: Exception) -> list[str]:
    messages = map(describe, error.errors()) if isinstance(error, ValidationError) else [str(error) or repr(error)]
    return [" ".join(message.split()) for message in messages]


def _of_feature(feature: str, flags: "EngineArgs") -> Obstacle:
    way_around = _WAY_AROUND.search(feature)
    feature = _WAY_AROUND.sub("", feature)
    named = named_in(feature, flags)
    if way_around:
        advice = f"{way_around[1][0].upper()}{way_around[1][1:]}."
    elif re.search(_NAME, feature):
        advice = "Leave one of them out." if len(named.fields) + len(named.variables) > 1 else "Leave it out."
    else:
        advice = _ANOTHER_MODEL
    if not (words := typed(named, flags)):
        return Obstacle(f"{flags.model}: {Unsupported(feature)} {advice}", named)
    return Obstacle(f"{words}: {Unsupported(_NAMES_IN_BRACKETS.sub('', feature))} {advice}", named)


def _of_our_message(message: str, flags: "EngineArgs") -> Obstacle:
    """Its first sentence says what is wrong. The flags in later ones are advice."""
    first_sentence = message.partition(". ")[0]
    fields = named_in(first_sentence, flags).fields + meant_by_vllm(first_sentence, flags).fields
    named = Named(list(dict.fromkeys(fields)), variables_in(message))
    words = typed(Named(named.fields, []), flags)
    return Obstacle(f"{words}: {_NAMES_IN_BRACKETS.sub('', message)}" if words else message, named)


def _of_vllms_message(message: str, flags: "EngineArgs", culprit: str | None) -> Obstacle:
    named = Named([culprit], []) if culprit else meant_by_vllm(message, flags)
    words = typed(named, flags)
    return Obstacle(f"{words}: {message.rstrip('.')}. Change it, or leave it out." if words else message, named)
