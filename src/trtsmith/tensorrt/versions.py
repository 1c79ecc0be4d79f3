"""Versions of TensorRT proper."""

Version = tuple[int, int]


def parse_version(text: str) -> Version:
    major, minor = f"{text}.0".split(".")[:2]
    return int(major), int(minor)
