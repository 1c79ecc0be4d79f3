from pathlib import Path
from typing import Annotated

import typer

import trtsmith
from trtsmith.cli import options as o
from trtsmith.cli.outcome import perform


def verify(
    source: o.SourceArgument,
    candidates: Annotated[
        list[Path], typer.Argument(metavar="CANDIDATE...", help="Engines or ONNX files.")
    ],
    shape: o.Shape = None,
    profile: o.Profile = None,
    batch: o.Batch = None,
    batches: o.Batches = None,
    min_shapes: o.MinShapes = None,
    opt_shapes: o.OptShapes = None,
    max_shapes: o.MaxShapes = None,
    data: o.Data = None,
    max_samples: o.MaxSamples = None,
    tolerance: o.Tolerance = None,
    metric: o.Metric = None,
    locate: Annotated[bool, o.option(help="On a miss, find the first node that diverges.")] = True,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Compare models with their source, and name where they diverge."""
    given = dict(locals())
    del given["source"], given["candidates"]
    result = perform(
        lambda: trtsmith.verify(source, candidates, **o.keywords(given)),
        "show_verify",
        as_json,
        debug,
    )
    if not result.passed:
        typer.echo("error: A candidate misses its tolerance. The report says where.", err=True)
        raise typer.Exit(trtsmith.ToleranceError.exit_status)
