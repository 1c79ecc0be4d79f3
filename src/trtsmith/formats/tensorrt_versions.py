"""The names of TensorRT's flavours, and the versions of TensorRT proper."""

Version = tuple[int, int]

TITLES = {"tensorrt": "TensorRT", "rtx": "TensorRT-RTX"}


def parse_version(text: str) -> Version:
    major, minor = f"{text}.0".split(".")[:2]
    return int(major), int(minor)
