"""Reads the options back from the command that a manifest records."""

from collections.abc import Iterable
from typing import Any, get_origin

from trtsmith.core.shapes import parse_assignments, split_assignments
from trtsmith.formats.options.commands import BuildSpec


def keywords_in(words: Iterable[str]) -> dict[str, Any]:
    """Undo `BuildSpec.words`. A word that it would not give raises `ValueError`."""
    options = {each.flag: each for each in BuildSpec.declared() if each.kind.typed}
    keywords: dict[str, Any] = {}
    first, others, rest = list[str](), list[dict[str, Any]](), iter(words)
    for flag in rest:
        if (each := options.get(flag.replace("--no-", "--", 1))) and each.kind.typed is bool:
            keywords[each.name] = flag == each.flag
        elif (value := next(rest, None)) is None or not (each or flag == "--profile"):
            raise ValueError(f"its command has the unknown option {flag!r}")
        elif not each:
            others.append(parse_assignments(split_assignments(value)))
        elif each.name == "shapes":
            first.append(value)
        elif get_origin(each.kind.typed) is list:
            keywords.setdefault(each.name, []).append(value)
        else:
            keywords[each.name] = each.kind.typed(value)
    profiles = [parse_assignments(first), *others] if first else others
    return keywords | {"shapes": profiles} if profiles else keywords
