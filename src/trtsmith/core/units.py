"""Quantities in words."""


def size_in_words(size: int | None) -> str:
    if size is None:
        return "unknown"
    return f"{size / 1e6:.1f} MB" if abs(size) >= 1e5 else f"{size / 1e3:.1f} kB"


def axes_in_words(shape: tuple[int | str | None, ...]) -> str:
    return ",".join("?" if size is None else str(size) for size in shape) or "scalar"
