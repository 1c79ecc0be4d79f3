"""Says what TensorRT got wrong, and saves the smallest graph that shows it."""

import itertools
from pathlib import Path

from trtsmith.core.files import writing
from trtsmith.core.shapes import spell
from trtsmith.core.staging import Staging
from trtsmith.errors import InputError
from trtsmith.graph.io import write_model
from trtsmith.optimize.miscompiles.parts import Part
from trtsmith.optimize.miscompiles.search import WorkaroundSearch
from trtsmith.optimize.miscompiles.workbench import SECONDS
from trtsmith.tasks.data.numpy_files import write_npz


def explain(search: WorkaroundSearch, tensorrt: str, output: Path | None) -> str:
    """Describe a search that found no workaround. Its smallest graph is saved beside `output`."""
    fault, advice = search.fault, "Try another version of TensorRT, or another range."
    if not search.reproduced:
        return (
            f"That is not rounding: {tensorrt} computes the graph wrongly, though not when it is "
            f"built again for that profile alone. Try --exact-budget 0. {advice}"
        )
    count = len(fault.part.graph.graph)
    where = f"node {fault.node!r}" if count == 1 else f"{count} nodes up to {fault.node!r}"
    limit = f" in {SECONDS} s" if search.out_of_time else ""
    saved = f" {_save(fault.part, output)}" if output else ""
    return (
        f"That is not rounding: {tensorrt} computes {where} wrongly, and no workaround was "
        f"found{limit}.{saved} {advice}"
    )


def _save(part: Part, beside: Path) -> str:
    """Write the graph and its inputs under names that no file has. Return a sentence on them."""
    graph, inputs = _free_names(beside)
    try:
        with Staging() as staging, writing(inputs):
            write_model(part.graph, staging.path(graph))
            write_npz(staging.path(inputs), part.inputs)
    except InputError as error:
        return f"The graph that shows it was not saved. {error}"
    ranges = ", ".join(f"{name!r} {spell(axes)}" for name, axes in part.profile.items())
    return (
        f"'{graph}' shows it on the inputs in '{inputs}', when built for {ranges}. They hold some "
        "of your weights and of your data."
    )


def _free_names(beside: Path) -> list[Path]:
    stems = (f"{beside.stem}.fault{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    pairs = ([beside.with_name(stem + end) for end in (".onnx", ".npz")] for stem in stems)
    return next(pair for pair in pairs if not any(path.exists() for path in pair))
