"""`inspect`."""

from typing import Any

from typing_extensions import Unpack

from trtsmith.artifact.planfile import is_plan
from trtsmith.core.files import PathLike, existing_file
from trtsmith.core.staging import Staging
from trtsmith.inspection.engine_facts import EngineFacts, engine_facts
from trtsmith.inspection.graph_facts import GraphFacts, graph_facts
from trtsmith.report.page import Page, write_page
from trtsmith.stages.inputs import InputOptions, Inputs


def inspect(
    model: PathLike,
    *,
    nodes: bool = False,
    weight_values: bool = False,
    source: Any = None,
    experiments: bool = False,
    report: PathLike | None = None,
    **options: Unpack[InputOptions],
) -> GraphFacts | EngineFacts:
    """Describe an ONNX file or an engine, and say where its bytes go.

    Args:
        nodes: List every node with its attributes, or every layer of an engine.
        weight_values: List every weight with its first values and its range. This reads them all.
        source: The model that an engine was built from, if its manifest does not lead to it.
        experiments: Build the engine again with one thing changed at a time, to measure remedies.
        report: Where to write an HTML page.
        options: See `export`. The shapes are those at which arithmetic is counted.
    """
    path, inputs = existing_file(model, "model"), Inputs.parse(options)
    with Staging(protect=[path]) as staging:
        page = staging.path(report) if report else None
        facts: GraphFacts | EngineFacts = (
            engine_facts(path, inputs, source, experiments, nodes)
            if is_plan(path)
            else graph_facts(path, inputs, nodes, weight_values)
        )
        if page:
            write_page(page, Page(f"inspect {path.name}", facts=facts, size=facts.size))
    return facts
