"""Reads the JSON of any stored format, and refuses one that is damaged or too new."""

import contextlib
import json
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from trtsmith.errors import InputError

_DAMAGE = (
    AttributeError, EOFError, LookupError, OSError, RuntimeError, TypeError, ValueError,
    msgspec.ValidationError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


@dataclass
class _Versioned:
    format_version: int


class _TooNew(Exception):
    pass


@contextlib.contextmanager
def reading(what: str, advice: str) -> Iterator[None]:
    """Take any failure of the block for damage of `what`."""
    try:
        yield
    except _TooNew as error:
        raise InputError(f"{what} has {error}. Upgrade trtsmith.") from None
    except _DAMAGE as error:
        raise InputError(f"{what} cannot be read, and may be damaged: {error}. {advice}") from error


def parse(stored: str | bytes, newest: int) -> dict[str, Any]:
    """Parse a document. Call it within `reading`."""
    document = json.loads(stored)
    if (version := msgspec.convert(document, _Versioned).format_version) > newest:
        raise _TooNew(f"format {version}, and this trtsmith reads up to {newest}")
    return document


def require_at_most(archive: zipfile.ZipFile, limit: int) -> None:
    """Refuse a zip that unpacks to more bytes than trtsmith ever stores in one of its kind."""
    if sum(member.file_size for member in archive.infolist()) > limit:
        raise ValueError(f"it unpacks to more than {limit >> 20} MiB")
