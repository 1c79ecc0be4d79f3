"""The command line. Nothing heavy is imported until a command runs."""

from typing import Annotated

import typer

from trtsmith import __version__
from trtsmith.cli import bench, build, export, run, verify

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (build.build, export.export, run.run, verify.verify, bench.bench):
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
    app(prog_name="trtsmith")
