"""Collects samples for the parts of a bundle that generates, and converts each part."""

import itertools
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.progress import GRAPH_LIBRARIES, logging_at
from trtsmith.core.resources import limited_to, usable_cores
from trtsmith.core.side_by_side import room_for, side_by_side
from trtsmith.errors import TrtsmithError
from trtsmith.formats.generation import DRAW, MOST_CANDIDATES, STATE, STEP
from trtsmith.formats.options.commands import BuildSpec, ExportSpec
from trtsmith.publish.results import ExportResult
from trtsmith.runtime.cuda import find_gpu
from trtsmith.runtime.tensorrt import flavour
from trtsmith.runtime.token_loop import Request, Sampling, TokenLoop, place_in
from trtsmith.verification.generated import Trial

if TYPE_CHECKING:
    from trtsmith.frontends.generating.source import GeneratingModel

log = logging.getLogger(__name__)

Result = TypeVar("Result", bound=ExportResult)

_COPIES = 6  # Of its weights and its samples, that the build of a part holds at a time.


class Sampled(NamedTuple):
    part: Any
    data: list[Arrays]

    @property
    def size_bytes(self) -> int:
        arrays = (each for sample in self.data for each in sample.values())
        return sum(each.nbytes for each in (*self.part.module.parameters(), *arrays))


def with_samples(
    model: "GeneratingModel", trials: Sequence[Trial], precision: str
) -> dict[str, Sampled]:
    """Each trial runs once and in FP32, however many rows of the batch it fills."""
    log.info("Collecting samples for the parts")
    own, requests = model.generation, [each.request for each in trials]
    loop, few = model.loop(requests[0], precision, own.batch), requests[: own.batch]
    sampling = Sampling(1.0, own.top_k or MOST_CANDIDATES, own.top_p, np.random.default_rng(0))
    rows = itertools.islice(itertools.cycle(few), own.batch)
    controls = loop.controls([replace(each, sampling=sampling) for each in rows])
    given = {name: each for name, each in controls.items() if not name.startswith(STATE)}
    states, taken = _states(model.loop(few[0], "fp32", len(few)), few), np.arange(own.batch)

    def sample(part: Any, state: Arrays) -> Arrays:
        known = state | given
        arrays = {spec.name: known[spec.name].astype(spec.dtype) for spec in part.inputs}
        return {name: each[taken % len(each)] for name, each in arrays.items()}

    later = (Sampled(p, [sample(p, state) for state in states]) for p in (loop.draw, loop.step))
    first = Sampled(loop.first, list(loop.first_inputs(requests)))
    return dict(zip(own.parts, (first, *later), strict=True))


def _states(loop: TokenLoop, requests: Sequence[Request]) -> list[Arrays]:
    """Collect the step's inputs early in the texts, and then at places up to the cache's last."""
    inputs, states = loop.begin(requests), []
    first, last = place_in(inputs), loop.generation.places - 1
    for place in sorted({min(first + 5, last), min(first + 16, last), last}):
        if steps := place - place_in(inputs):
            inputs = loop.advance(inputs, steps)
        states.append(inputs)
    return states


def converted(
    parts: Mapping[str, Sampled],
    folder: Path,
    options: Mapping[str, Any],
    spec: ExportSpec,
    convert: Callable[..., Result],
) -> dict[str, Result]:
    """Where there is room, one part is exported while TensorRT's processes work on another."""

    def one(name: str) -> Result:
        return _converted(name, parts[name], folder, options, spec, convert)

    with limited_to(options.get("jobs")):
        cores, room = usable_cores(), room_for(_COPIES * max(p.size_bytes for p in parts.values()))
    if not (1 < len(parts) <= room and _may_share_the_gpu(spec)):
        return {name: one(name) for name in parts}
    options = {"layer_seconds": 0, **options, "jobs": cores // len(parts)}  # They share the GPU.
    order = sorted(parts, key=DRAW.__eq__)
    # Each build changes these for a while, and threads would restore them out of order.
    with warnings.catch_warnings(), logging_at(logging.ERROR, *GRAPH_LIBRARIES):
        made = dict(zip(order, side_by_side(one, order, len(order)), strict=True))
    return {name: made[name] for name in parts}


def _may_share_the_gpu(spec: ExportSpec) -> bool:
    """TensorRT proper times its kernels as it builds, and other work would spoil those times."""
    if not isinstance(spec, BuildSpec):
        return False
    able = flavour.choose_flavour(
        flavour.installed(), find_gpu(spec.device), spec.tensorrt, spec.targets
    )
    return able[0] == "rtx"


def _converted(
    name: str,
    sampled: Sampled,
    folder: Path,
    options: Mapping[str, Any],
    spec: ExportSpec,
    convert: Callable[..., Result],
) -> Result:
    from trtsmith.frontends.generating.parts import IN_FP32

    log.info("Converting the %s", name)
    (part, data), options, file = sampled, dict(options), folder / f"{name}.onnx"
    if name == DRAW:
        options["precision"] = "fp32"
    if name == STEP and options["precision"] != "fp32":
        options["keep_wide"] = IN_FP32
    if isinstance(spec, BuildSpec):
        options["save_onnx"], file = file, file.with_suffix(".engine")
        options["fp32_sums"] = options["precision"] == "fp16"  # Errors add up over a sequence.
        if not spec.targets and find_gpu(spec.device):  # They serve a part that has never run.
            options["store_samples"] = "none"
    if narrow := {n: "float16" for n, array in data[0].items() if array.dtype == np.float16}:
        options["dtypes"] = narrow
    try:
        made = convert(
            part.module, file, data=data, example_inputs=part.tensors(data[0]), **options
        )
    except TrtsmithError as error:
        error.args = (f"In the bundle's {name}: {error}",)
        raise
    log.info("The %s is off by %.1e", name, made.verification.error)
    return made
