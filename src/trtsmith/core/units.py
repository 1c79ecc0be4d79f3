"""Quantities in words, and read from them."""

import re

from trtsmith.errors import InputError


def parse_bytes(size: int | str) -> int:
    """Read a count of bytes, or a size such as `512M` or `2GiB`. Units are powers of 1024."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([KMG])I?)?B?", str(size).upper())
    if not match:
        raise InputError(f"{size!r} is not a size. Write it like 512M or 2G.")
    return int(float(match[1]) * 1024 ** " KMG".index(match[2] or " "))


def size_in_words(size: int | None) -> str:
    if size is None:
        return "unknown"
    return f"{size / 1e6:.1f} MB" if abs(size) >= 1e5 else f"{size / 1e3:.1f} kB"


def axes_in_words(shape: tuple[int | str | None, ...]) -> str:
    return ",".join("?" if size is None else str(size) for size in shape) or "scalar"
