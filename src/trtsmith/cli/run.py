from pathlib import Path
from typing import Annotated, Any

import typer

from trtsmith.cli import options as o
from trtsmith.cli.groups import taking
from trtsmith.cli.outcome import perform


@taking(o.preprocessing, o.printing)
def run(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An engine or an ONNX file.")],
    data: Annotated[
        Path, o.option(value="PATH", help="An .npz, .npy, image or NIfTI file, or a folder.")
    ],
    output: Annotated[
        Path, o.option("-o", "--output", value="OUT.npz", help="The results; or a .nii.gz.")
    ],
    device: o.Device = None,
    plugins: o.Plugins = None,
    independent: Annotated[
        bool | None, o.option("--independent", help="Vouch that a long batch may be run in pieces.")
    ] = None,
    **shared: Any,
) -> None:
    """Run an engine or an ONNX file, and save its outputs."""
    perform("run", locals())
