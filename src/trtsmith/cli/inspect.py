from pathlib import Path
from typing import Annotated, Any

import typer

from trtsmith.cli import options as o
from trtsmith.cli.groups import taking
from trtsmith.cli.outcome import perform


@taking(o.ranges, o.inputs, o.reporting, o.printing)
def inspect(
    model: Annotated[Path, typer.Argument(metavar="FILE", help="An ONNX file or an engine.")],
    nodes: Annotated[bool, o.option("--nodes", help="List every node, or every layer.")] = False,
    weight_values: Annotated[
        bool, o.option("--weight-values", help="List every weight's first values and range.")
    ] = False,
    source: Annotated[
        o.Text, o.option(value="MODEL", help="What an engine was built from.")
    ] = None,
    experiments: Annotated[
        bool, o.option("--experiments", help="Measure remedies by building the engine again.")
    ] = False,
    **shared: Any,
) -> None:
    """Describe an ONNX file or an engine, and say where its bytes go."""
    perform("inspect", locals())
