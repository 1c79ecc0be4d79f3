"""The command line. Nothing heavy is imported until a command runs."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from trtsmith import __version__
from trtsmith.cli.commands import Command, ConvertingCommand, Leading, command
from trtsmith.cli.examples import EXAMPLES
from trtsmith.formats.options import commands as specs
from trtsmith.formats.options.options import Options

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_ANY_MODEL = "A model's file or folder, hf://ORG/NAME, or a factory such as models.py:make."
_SOURCE = Leading("source", str, "SOURCE", _ANY_MODEL)
_MODEL = Leading("model", Path, "MODEL", "An engine, an ONNX file or a bundle.")
_DATA = Leading("data", Path, "PATH", "A file or a folder of samples.", ("--data",))


def _output(placeholder: str, help: str) -> Leading:
    return Leading("output", Path, placeholder, help, ("-o", "--output"))


def _add(name: str, spec: type[Options], help: str, *leading: Leading) -> None:
    kind = ConvertingCommand if issubclass(spec, specs.ExportSpec) else Command
    app.command(name, cls=kind, help=help, epilog=EXAMPLES[name])(command(name, spec, leading))


_add(
    "build", specs.BuildSpec, "Build a TensorRT engine, and verify it against its source.",
    _SOURCE, _output("X.engine", "The engine, or NAME.bundle for a model that generates."),
)  # fmt: skip
_add(
    "export", specs.GraphSpec, "Write the verified ONNX graph. Needs no TensorRT.",
    _SOURCE, _output("X.onnx", "The graph, or NAME.bundle for a model that generates."),
)  # fmt: skip
_add(
    "run", specs.RunSpec, "Run an engine or an ONNX file, and save its outputs.",
    _MODEL, _DATA, _output("OUT", "The results: .json, .jsonl, .npz, .nii.gz, .srt or .vtt."),
)  # fmt: skip
_add("serve", specs.ServeSpec, "Answer texts, pictures or audio over HTTP.", _MODEL)
_add(
    "verify", specs.VerifySpec, "Compare models with their source, and name where they diverge.",
    _SOURCE._replace(help=f"{_ANY_MODEL} Or an engine alone, for the samples that it stored."),
    Leading("candidates", list[Path], "[CANDIDATE...]", "Engines or ONNX files.", default=None),
)  # fmt: skip
_add(
    "bench", specs.BenchSpec, "Time engines, ONNX files and frameworks' models side by side.",
    Leading("models", list[str], "MODEL...", "Engines, or any sources."),
)  # fmt: skip
_add("inspect", specs.InspectSpec, "Describe a model's file, and say where its bytes go.", _MODEL)
_add(
    "make", specs.MakeSpec, "Build those models of a project file that have changed.",
    Leading("project", Path, "[FILE]", "The project file.", default=Path("trtsmith.toml")),
)  # fmt: skip
_add("doctor", specs.DoctorSpec, "Say what is installed, what conflicts, and how to mend it.")
_add(
    "package", specs.PackageSpec, "Add a model to a repository of Triton Inference Server.",
    _MODEL, Leading("triton", Path, "DIR", "The model repository.", ("--triton",)),
)  # fmt: skip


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
    """A trained model in, a verified and fast TensorRT engine out.

    Each command's --help begins with examples. Start with: trtsmith build --help
    """


def main() -> None:
    try:
        app(prog_name="trtsmith")
    except SystemExit as stop:  # Even a usage error owes `--json` its one document.
        explain = getattr(stop.__context__, "format_message", None)
        if explain and "--json" in sys.argv:
            typer.echo(json.dumps({"error": {"type": "InputError", "message": explain()}}))
        raise
