from pathlib import Path
from typing import Annotated

import typer

import trtsmith
from trtsmith.cli import options as o
from trtsmith.cli.outcome import perform


def bench(
    models: Annotated[
        list[Path], typer.Argument(metavar="MODEL...", help="Engines or ONNX files.")
    ],
    shape: o.Shape = None,
    profile: o.Profile = None,
    batch: o.Batch = None,
    batches: o.Batches = None,
    min_shapes: o.MinShapes = None,
    opt_shapes: o.OptShapes = None,
    max_shapes: o.MaxShapes = None,
    data: o.Data = None,
    seconds: Annotated[
        float | None, o.option(value="S", help="How long to time each row (default 1).")
    ] = None,
    layers: Annotated[
        bool, o.option("--layers", help="Also time each layer of each engine.")
    ] = False,
    device: o.Device = None,
    as_json: o.Json = False,
    debug: o.Debug = False,
) -> None:
    """Time engines and ONNX files side by side."""
    given = dict(locals())
    del given["models"]
    perform(lambda: trtsmith.bench(models, **o.keywords(given)), "show_bench", as_json, debug)
