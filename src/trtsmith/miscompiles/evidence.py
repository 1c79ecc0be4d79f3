"""Saves the smallest graph that shows a fault, so that it can be reported or tried elsewhere."""

import itertools
from pathlib import Path

from trtsmith.core.files import writing
from trtsmith.core.shapes import spell
from trtsmith.core.staging import Staging
from trtsmith.data.numpy_files import write_npz
from trtsmith.errors import InputError
from trtsmith.graph.io import write_model
from trtsmith.miscompiles.parts import Part


def save_evidence(part: Part, beside: Path) -> str:
    """Write the graph and its inputs under names that no file has. Return a sentence on them."""
    graph, inputs = _free_names(beside)
    try:
        with Staging() as staging, writing(inputs):
            write_model(part.graph, staging.path(graph))
            write_npz(staging.path(inputs), part.inputs)
    except InputError as error:
        return f"The graph that shows it was not saved. {error}"
    ranges = ", ".join(f"{name!r} {spell(axes)}" for name, axes in part.profile.items())
    return f"'{graph}' shows it on the inputs in '{inputs}', when built for {ranges}."


def _free_names(beside: Path) -> list[Path]:
    stems = (f"{beside.stem}.fault{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    pairs = ([beside.with_name(stem + end) for end in (".onnx", ".npz")] for stem in stems)
    return next(pair for pair in pairs if not any(path.exists() for path in pair))
