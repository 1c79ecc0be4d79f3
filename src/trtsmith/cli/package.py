from pathlib import Path
from typing import Annotated, Any

import typer

from trtsmith.cli import options as o
from trtsmith.cli.groups import taking
from trtsmith.cli.outcome import perform


@taking(o.ranges, o.printing)
def package(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An engine or an ONNX file.")],
    triton: Annotated[Path, o.option(value="DIR", help="The model repository.")],
    name: Annotated[
        o.Text, o.option("--name", value="NAME", help="The model's name there.")
    ] = None,
    instances: Annotated[int | None, o.option(value="N", help="Copies that run at once.")] = None,
    queue_microseconds: Annotated[
        int | None, o.option(value="N", help="How long a request may wait for a batch (100).")
    ] = None,
    gpu: Annotated[bool, o.option("--gpu", help="Serve an ONNX file on the GPU.")] = False,
    **shared: Any,
) -> None:
    """Add a model to a repository of Triton Inference Server."""
    perform("package", locals())
