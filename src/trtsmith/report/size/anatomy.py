"""What a plan's own bytes show. The format is NVIDIA's and undocumented, so all of it is optional.

A table in the header may give a section of code and one of weights. TensorRT-RTX describes each
profile's program in text, with every constant that it stores and the ONNX nodes that read it.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from trtsmith.core.tensors import TensorSpec
from trtsmith.runtime.tensorrt.layers import nodes_in

_SECTION = struct.Struct("<4s4xQQ")
_PROGRAM = re.compile(rb"header \{\n  version = [^\0]*")
_TEXT = re.compile(rb"[\t\n\x1e\x1f\x20-\x7e]{200,}")
_TENSOR = re.compile(
    r'^  tensor=\{ .*?(?:const_payload_size=(\d+) )?dims=\{([^}\n]*)\}[^"\n]* name="([^"\n]*)"'
    r".*?(?:stride_order=\{([\d ]*)\}.*)? type=(\w+)",
    re.MULTILINE,
)
_TYPES = {"float": "float32", "half": "float16", "bf16": "bfloat16", "int": "int32"}


@dataclass(frozen=True)
class Constant:
    bytes: int
    shape: tuple[int, ...]
    layout: str  # Its type and the order of its axes.
    made_up: bool  # By the builder, and not from a weight.
    nodes: tuple[str, ...]  # Those fused into the first kernel that reads it.
    profile: int


@dataclass(frozen=True)
class Anatomy:
    weight_section: int | None
    kernels: dict[int, int]  # Bytes by profile.
    constants: tuple[Constant, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    targets: tuple[str, ...]


def dissect(plan: bytes) -> Anatomy:
    sections = dict(_sections(plan))
    start, size = sections.get(b"ENGN", (0, len(plan)))
    code = plan[start : start + size]
    starts: dict[int, int] = {0: 0}
    programs: list[tuple[int, str]] = []
    for match in _PROGRAM.finditer(code):
        text = match[0].decode(errors="replace")
        if marked := re.search(r" \[profile (\d{1,6})\]", text):
            starts.setdefault(int(marked[1]), match.start())
        if "accelerators={*}" not in text:  # Those are single kernels within a program.
            programs.append((max(starts), text))
    spans = zip(starts.items(), [*list(starts.values())[1:], len(code)], strict=True)
    first = [text for profile, text in programs if not profile]
    taken, given = (dict(_edges(first, side)) for side in ("inputs", "outputs"))
    targets = re.findall(r"accelerators=\{([\w ]*)\}", first[0] if first else "")
    return Anatomy(
        weight_section=sections[b"WGHT"][1] if b"WGHT" in sections else None,
        kernels={profile: _kernel_bytes(code[a:b], bool(programs)) for (profile, a), b in spans},
        constants=tuple(each for profile, text in programs for each in _constants(text, profile)),
        inputs=tuple(spec for name, spec in taken.items() if name not in given),
        outputs=tuple(spec for name, spec in given.items() if name not in taken),
        targets=tuple(" ".join(targets).split()),
    )


def _sections(plan: bytes) -> Iterator[tuple[bytes, tuple[int, int]]]:
    for at in range(64, min(64 + 4 * _SECTION.size, len(plan) - _SECTION.size), _SECTION.size):
        tag, start, size = _SECTION.unpack_from(plan, at)
        if tag.isalpha() and start + size <= len(plan):
            yield tag[::-1], (start, size)


def _kernel_bytes(code: bytes, as_source: bool) -> int:
    # RTX keeps kernels as source code, and TensorRT proper as ELF images.
    if as_source:
        return sum(match.end() - match.start() for match in _TEXT.finditer(code))
    total = end = 0
    for start in (match.start() for match in re.finditer(rb"\x7fELF\x02", code[:-64])):
        programs, sections = struct.unpack_from("<QQ", code, start + 32)
        entry, entries, section, count = struct.unpack_from("<4H", code, start + 54)
        size = max(programs + entry * entries, sections + section * count)
        if start >= end and start + size <= len(code):
            total, end = total + size, start + size
    return total


def _constants(program: str, profile: int) -> Iterator[Constant]:
    readers: dict[str, tuple[str, ...]] = {}
    for line in program.split("\n"):
        if nodes := nodes_in(line):
            for name in re.findall(r'"([^"]*)"', line):
                readers.setdefault(name, nodes)
    for size, dims, name, order, dtype in _TENSOR.findall(program):
        if size:
            made_up = re.fullmatch(r"__mye\d+", name) is not None
            shape = tuple(size or 0 for size in _axes(dims))
            yield Constant(int(size), shape, dtype + order, made_up, readers.get(name, ()), profile)


def _edges(programs: list[str], side: str) -> Iterator[tuple[str, TensorSpec]]:
    for program in programs:
        listed = re.search(rf"^  {side}=\{{(.*)\}}$", program, re.MULTILINE)
        names = re.findall(r'"([^"]*)"', listed[1] if listed else "")
        tensors = {name: (dims, dtype) for _, dims, name, _, dtype in _TENSOR.findall(program)}
        for name in (name for name in names if name in tensors and "_shapeInput" not in name):
            dims, dtype = tensors[name]
            name = name.removesuffix(".1")
            yield name, TensorSpec(name, _TYPES.get(dtype, dtype), _axes(dims))


def _axes(dims: str) -> tuple[int | None, ...]:
    # A dynamic axis is a quoted name.
    return tuple(int(size) if size else None for size in re.findall(r'"[^"]*"|(\d{1,18})', dims))
