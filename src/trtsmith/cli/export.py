from pathlib import Path
from typing import Annotated, Any

from trtsmith.cli import options as o
from trtsmith.cli.groups import taking
from trtsmith.cli.outcome import perform


@taking(o.ranges, o.inputs, o.preprocessing, o.judging, o.converting, o.printing)
def export(
    source: o.SourceArgument,
    output: Annotated[Path, o.option("-o", "--output", value="X.onnx", help="The graph.")],
    precision: Annotated[
        str, o.option(value="NAME", help="fp32 (default), fp16, bf16, int8, int8-weights or fp8.")
    ] = "fp32",
    **shared: Any,
) -> None:
    """Write the verified ONNX graph. Needs no TensorRT."""
    perform("export", locals())
