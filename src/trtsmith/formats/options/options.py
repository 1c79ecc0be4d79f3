"""Declares an option once: as a keyword, a flag, a line of help and words of a command."""

import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from typing_extensions import Self

from trtsmith.core.files import named_files
from trtsmith.errors import InputError
from trtsmith.formats.options.kinds import LABELS, Kind

F = TypeVar("F", bound=Callable[..., Any])
Group = TypeVar("Group", bound="Options")


@dataclass(frozen=True)
class Option:
    name: str
    default: Any
    kind: Kind
    help: str
    flag: str
    recorded: bool  # False for what leaves the result as it is, such as the path of a report.
    heading: str  # Of its group in the help.

    def is_absent(self, value: Any) -> bool:
        """Tell whether a keyword says "none": None, False, or "" for a list of names."""
        if value is False:
            return self.kind.typed is not bool and not self.default
        return value is None or (isinstance(value, str) and not value and self.default == ())


def option(
    kind: Kind, help: str, default: Any = None, *, flag: str = "", recorded: bool = True
) -> Any:
    """Declare a field of `Options`. Its flag is its name with dashes, unless one is given."""
    return dataclasses.field(default=default, metadata={"option": (kind, help, flag, recorded)})


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of options. Making one parses and checks each value; None means the default."""

    unused: ClassVar[tuple[str, ...]] = ()  # Inherited options that this command has no use for.
    heading: ClassVar[str] = "Options"  # In the help, above the options that this class declares.

    @classmethod
    def declared(cls) -> Iterator[Option]:
        return (each for each in cls._inherited() if each.name not in cls.unused)

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """Read a caller's keywords. One that the command would ignore is refused."""
        spec = cls(**keywords)
        taken = {each.name for each in cls.declared()}
        for name, default in ((each.name, each.default) for each in dataclasses.fields(cls)):
            if name not in taken and getattr(spec, name) is not default and name in keywords:
                raise InputError(f"This function has no use for `{name}`. Leave it out.")
        return spec

    @classmethod
    @functools.cache
    def _inherited(cls) -> tuple[Option, ...]:
        return tuple(cls._declarations())

    @classmethod
    def _declarations(cls) -> Iterator[Option]:
        for field in (each for each in dataclasses.fields(cls) if "option" in each.metadata):
            kind, help, flag, recorded = field.metadata["option"]
            flag = flag or f"--{field.name.replace('_', '-')}"
            first = next(c for c in reversed(cls.__mro__) if field.name in vars(c))
            heading = vars(first).get("heading", Options.heading)
            yield Option(field.name, field.default, kind, help, flag, recorded, heading)

    def __post_init__(self) -> None:
        for each in self._inherited():
            given = each.default if each.is_absent(given := getattr(self, each.name)) else given
            try:
                value = None if given is None else each.kind.parse(given)
            except InputError:
                raise
            except (TypeError, ValueError, OverflowError) as error:
                raise InputError(f"{each.flag} takes {each.kind.takes}; not {given!r}.") from error
            object.__setattr__(self, each.name, value)

    def given(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        return {
            each.name: value
            for each in self.declared()
            if (value := getattr(self, each.name)) is not None
            and (each.default is None or value != each.kind.parse(each.default))
        }

    def files(self, use: str) -> list[Path]:
        """List the files and folders that these options name to be `read`, or to be `written`."""
        named = ((each, getattr(self, each.name)) for each in self.declared())
        return [
            path
            for each, value in named
            if each.kind.files == use and not (each.kind is LABELS and isinstance(value, tuple))
            for path in named_files(value)
        ]

    def part(self, group: type[Group]) -> Group:
        """Return the options that another group has too."""
        return group(**{each.name: getattr(self, each.name) for each in group.declared()})

    def words(self) -> list[str]:
        """Spell the options that decide the result, as the command line takes them."""
        given = self.given()
        recorded = (each for each in self.declared() if each.recorded and each.name in given)
        return [word for each in recorded for word in each.kind.words(each.flag, given[each.name])]


def takes(spec: type[Options]) -> Callable[[F], F]:
    """Show a spec's options in the signature and docstring of a function with `**options`."""

    def describe(function: F) -> F:
        signature, lines = inspect.signature(function), ["", "Keyword Args:"]
        parameters = list(signature.parameters.values())[:-1]
        for each in spec.declared():
            only_named = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(each.name, only_named, default=each.default))
            text = f"{each.name}: {each.help} {each.kind.in_python}"
            lines += textwrap.wrap(text, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", *lines])
        return function

    return describe
