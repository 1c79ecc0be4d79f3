"""Makes a command's flags from its spec, and its function's keywords from those flags."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import typer
from typer.core import TyperCommand

from trtsmith.cli.outcome import perform
from trtsmith.core.shapes import Range, parse_assignments, parse_trtexec, split_assignments
from trtsmith.errors import InputError
from trtsmith.formats.options.commands import ExportSpec
from trtsmith.formats.options.groups import Judging, ModelOptions, Ranges
from trtsmith.formats.options.kinds import EITHER_WAY
from trtsmith.formats.options.options import Options
from trtsmith.formats.options.precisions import TOLERANCES

_ARGUMENTS = "Arguments"
_FIRST = (_ARGUMENTS, *(c.heading for c in (Options, Ranges, ModelOptions, ExportSpec, Judging)))


class Leading(NamedTuple):
    """An argument that the function takes by position. With `flags`, it is a required option."""

    name: str
    typed: Any
    placeholder: str
    help: str
    flags: tuple[str, ...] = ()
    default: Any = ...


class Command(TyperCommand):
    """Shows examples, and then the options under the headings of their specs' groups."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            for line in (self.epilog or "").splitlines():  # Unwrapped, so that they can be pasted.
                formatter.write(f"  {line}\n")
        groups: dict[str, list[tuple[str, str]]] = {_ARGUMENTS: [], Options.heading: []}
        for each in self.get_params(ctx):
            if record := each.get_help_record(ctx):
                heading = getattr(each, "rich_help_panel", None) or Options.heading
                groups.setdefault(heading, []).append(record)
        for heading in sorted(filter(groups.get, groups), key=_place):
            with formatter.section(heading):
                formatter.write_dl(groups[heading])

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """Write nothing, as the examples come first."""


def _place(heading: str) -> int:
    """Put first what most builds need. Other groups keep their order."""
    return _FIRST.index(heading) if heading in _FIRST else len(_FIRST)


class ConvertingCommand(Command):
    """Answers trtexec's flags for a precision, which would be taken for a mistyped --fp16-io."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if flags := {"--best", "--half", *(f"--{name}" for name in TOLERANCES)} & set(args):
            ctx.fail(f"No such option: {min(flags)}. Use --precision {'|'.join(TOLERANCES)}.")
        return super().parse_args(ctx, args)


def command(name: str, spec: type[Options], leading: Sequence[Leading]) -> Callable[..., None]:
    def call(as_json: bool, debug: bool, **given: Any) -> None:
        arguments: list[Any] = [
            [] if (a := given.pop(each.name)) is None else a for each in leading
        ]
        verbose = bool(given.pop("verbose")) if "verbose" in given else None
        perform(name, arguments, lambda: _keywords(given), as_json, debug, verbose)

    parameters = [
        inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=info, annotation=typed)
        for key, typed, info in _parameters(spec, leading)
    ]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in parameters}
    return call


def _parameters(spec: type[Options], leading: Sequence[Leading]) -> Iterator[tuple[str, Any, Any]]:
    def flag(name: str, placeholder: str, help: str, heading: str = Options.heading) -> Any:
        shown: Any = {"help": help, "show_default": False, "rich_help_panel": heading}
        return typer.Option(None, name, metavar=placeholder or None, **shown)

    for first in leading:
        make: Any = typer.Option if first.flags else typer.Argument
        told = {"metavar": first.placeholder, "help": first.help, "rich_help_panel": _ARGUMENTS}
        info = make(first.default, *first.flags, **told)
        yield first.name, first.typed, info
    for each in spec.declared():
        if each.kind.typed is None:
            continue
        two_ways = each.default is True or each.kind is EITHER_WAY
        name = f"{each.flag}/--no-{each.flag[2:]}" if two_ways else each.flag
        shown = f" Default: {each.default}." if each.default and each.default is not True else ""
        info = flag(name, each.kind.placeholder, each.help + shown, each.heading)
        yield each.name, each.kind.typed | None, info
        if each.name == "shapes":
            more = flag("--profile", "'A=AXES;B=AXES'", "A further set of ranges.", each.heading)
            yield "profile", list[str] | None, more
            for which in Range._fields:
                words = "SHAPES", "As for trtexec: x:1x3x640x640."
                as_trtexec = flag(f"--{which}Shapes", *words, each.heading)
                yield f"{which}_shapes", str | None, as_trtexec
    yield "as_json", bool, flag("--json", "", "Print one JSON document and nothing else.")
    if issubclass(spec, ExportSpec):
        yield (
            "verbose",
            bool,
            flag("--verbose", "", "Print each step, each choice and all figures."),
        )
    yield "debug", bool, flag("--debug", "", "Show TensorRT's log, and tracebacks.")


def _keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """Leave out what was not given, and gather the ways of spelling ranges into `shapes`."""
    given = {name: value for name, value in flags.items() if value not in (None, [], ())}
    profiles: list[dict[str, Any]] = []
    trtexec = [given.pop(f"{which}_shapes", None) for which in Range._fields]
    if any(trtexec) and "shapes" in given:
        raise InputError("--shape and --optShapes say the same thing. Use only one of them.")
    if any(trtexec):
        profiles.append(parse_trtexec(*trtexec))
    if "shapes" in given:
        profiles.append(parse_assignments(given["shapes"]))
    for profile in given.pop("profile", ()):
        profiles.append(parse_assignments(split_assignments(profile)))
    return given | {"shapes": profiles} if profiles else given
