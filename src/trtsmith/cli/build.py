from pathlib import Path
from typing import Annotated, Any

from trtsmith.cli import options as o
from trtsmith.cli.groups import taking
from trtsmith.cli.outcome import perform


@taking(o.ranges, o.inputs, o.preprocessing, o.judging, o.converting, o.reporting, o.printing)
def build(
    source: o.SourceArgument,
    output: Annotated[Path, o.option("-o", "--output", value="X.engine", help="The engine.")],
    precision: Annotated[
        str,
        o.option(value="NAME", help="fp32, fp16 (default), bf16, int8, int8-weights, fp8 or auto."),
    ] = "fp16",
    save_onnx: Annotated[
        Path | None, o.option(value="PATH", help="Also write the graph that TensorRT was given.")
    ] = None,
    tune: Annotated[
        bool, o.option("--tune", help="Time equivalent engines and keep the fastest.")
    ] = False,
    tune_seconds: Annotated[
        float | None, o.option(value="S", help="The time that --tune may take (default 300).")
    ] = None,
    exact_budget: Annotated[
        str | None, o.option(value="SIZE", help="What exact profiles may add (default 64M).")
    ] = None,
    workspace: Annotated[
        str | None, o.option(value="SIZE", help="A limit on scratch memory, such as 2G.")
    ] = None,
    optimization_level: Annotated[
        int | None, o.option(value="0-5", help="TensorRT's optimisation level.")
    ] = None,
    targets: Annotated[
        list[str] | None,
        o.option("--target", value="smNN", help="On RTX, a GPU to build for, or portable."),
    ] = None,
    tensorrt: Annotated[
        str | None, o.option(value="tensorrt|rtx", help="The flavour, where both are installed.")
    ] = None,
    refit: Annotated[bool, o.option("--refit", help="Let its weights be replaced later.")] = False,
    strip_weights: Annotated[
        bool, o.option("--strip-weights", help="Keep the weights in X.engine.onnx.")
    ] = False,
    **shared: Any,
) -> None:
    """Build a TensorRT engine, and verify it against its source."""
    perform("build", locals())
