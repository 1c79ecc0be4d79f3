from pathlib import Path
from typing import Annotated, Any

import typer

import trtsmith
from trtsmith.cli import options as o
from trtsmith.cli.groups import taking
from trtsmith.cli.outcome import perform


@taking(o.ranges, o.inputs, o.preprocessing, o.judging, o.reporting, o.printing)
def verify(
    source: o.SourceArgument,
    candidates: Annotated[
        list[Path], typer.Argument(metavar="CANDIDATE...", help="Engines or ONNX files.")
    ],
    locate: Annotated[bool, o.option(help="On a miss, find the first node that diverges.")] = True,
    **shared: Any,
) -> None:
    """Compare models with their source, and name where they diverge."""
    if not perform("verify", locals(), "source", "candidates").passed:
        typer.echo("error: A candidate misses its tolerance. The report says where.", err=True)
        raise typer.Exit(trtsmith.ToleranceError.exit_status)
