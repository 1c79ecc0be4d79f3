"""TensorRT's messages, without their C++ locations and with what to do about them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from trtsmith.errors import BuildError

_CLUTTER = re.compile(
    r"\[?\w+\.cpp(::?\w+)+\]?|In \S+ at /_src/\S+?(?=[ )]|$)|\w+::\w+: |Error Code \d+: [\w ]+? \("
    r"|Invalid Node - \S+|Assertion failed:|\(cudaError 35.*"
)
# Warnings that mean the engine would compute something else than the graph does.
WRONG_ENGINE = re.compile(r"Defaulting to INT8|was clamped|Clamping to")
# What can be done about these two depends on the node's operands.
NEEDS_CONSTANT = r"be an initializer|a (build-time )?constant|isInFlight|Int64. Type is Float"
WRONG_TYPE = r"must have type|requires inputs with type|unsupported.* type|ONNX dat[ae] type"
_ADVICE = {
    r"out ?of ?memory|insufficient memory": "Free GPU memory, or lower the range's maximum.",
    r"not find any implementation|no runners|dedicated kernel": (
        "It has no kernel for that node. Try another precision or --target, or a newer TensorRT."
    ),
    r"call to stub": "This flavour lacks that step. Use TensorRT proper, or leave it out.",
    r"not found in the plugin registry": "Load the plugin's library with --plugin.",
}
_FOR_A_RANGE = {
    r"exceeds the limit of|volume exceeds|too large": "Lower the range's maximum.",
    r"profile|k(MIN|OPT|MAX) |reshape changes volume|dimensions not compatible": (
        "The network cannot take every size in the range. Narrow --shape."
    ),
}


@dataclass(frozen=True)
class Fault:
    node: str  # Empty if TensorRT named none.
    operator: str
    message: str


class ParseError(BuildError):
    faults: tuple[Fault, ...] = ()

    @classmethod
    def of(cls, title: str, faults: Sequence[Fault]) -> "ParseError":
        lines = (f"  node {each.node!r} ({each.operator}): {each.message}" for each in faults)
        advice = advice_for(faults[0].message) or "Keep these nodes in FP32 with --keep-wide."
        error = cls("\n".join([f"{title} cannot read the model:", *dict.fromkeys(lines), advice]))
        error.faults = tuple(faults)
        return error


def cleaned(message: str) -> str:
    if worded := re.search(r'&& "(.*)"', message):  # An assertion that explains itself.
        message = worded[1].replace('" "', "")
    message = re.sub(
        r"^(Assertion failed: )?[^:]*([=!]=|\w\(\w*\))[^A-Z]*?.*?: (?=[A-Z]\w+ )", "", message
    )
    text = " ".join(_CLUTTER.sub(" ", message).split())
    text = re.sub(r"Cuda Runtime \( ?\)?|\s\)(?=\s|$)", "", text)
    if len(text) > 500:  # The error that ended the work comes last.
        text = f"{text[:150]} ... {text[-350:]}"
    return text.strip(" .:()!") + "."


def advice_for(message: str, has_range: bool = True) -> str | None:
    known = _ADVICE | (_FOR_A_RANGE if has_range else {})
    return next((words for key, words in known.items() if re.search(key, message, re.I)), None)
