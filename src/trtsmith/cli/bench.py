from typing import Annotated, Any

import typer

from trtsmith.cli import options as o
from trtsmith.cli.groups import taking
from trtsmith.cli.outcome import perform


@taking(o.ranges, o.inputs, o.preprocessing, o.reporting, o.printing)
def bench(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="Engines, or any sources.")
    ],
    seconds: Annotated[
        float | None, o.option(value="S", help="How long to time each row (default 1).")
    ] = None,
    layers: Annotated[
        bool, o.option("--layers", help="Also time each layer of each engine.")
    ] = False,
    device: o.Device = None,
    **shared: Any,
) -> None:
    """Time engines, ONNX files and frameworks' models side by side."""
    perform("bench", locals(), "models")
