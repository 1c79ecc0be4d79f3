"""How added nodes are named, so that an engine's layers lead back to the source's nodes."""

from collections.abc import Container

MARK = "~"  # In an added node's name, it follows that of the source's node which it serves.


def source_of(name: str, known: Container[str]) -> str:
    """Return the nearest of the known nodes that this one was added for, or else its own name."""
    while name not in known and MARK in name:
        name = name.rpartition(MARK)[0]
    return name
