"""The command line. Nothing heavy is imported until a command runs."""

import json
import sys
from typing import Annotated

import typer

from trtsmith import __version__
from trtsmith.cli import bench, build, doctor, export, inspect, package, run, verify

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    build.build,
    export.export,
    run.run,
    verify.verify,
    bench.bench,
    inspect.inspect,
    doctor.doctor,
    package.package,
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"trtsmith {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """A trained model in, a verified and fast TensorRT engine out."""


def main() -> None:
    try:
        app(prog_name="trtsmith")
    except SystemExit as stop:  # Even a usage error owes `--json` its one document.
        explain = getattr(stop.__context__, "format_message", None)
        if explain and "--json" in sys.argv:
            typer.echo(json.dumps({"error": {"type": "InputError", "message": explain()}}))
        raise
