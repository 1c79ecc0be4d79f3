"""Named tensors: their descriptions, and bringing a caller's arrays into line with them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from trtsmith.errors import InputError

Arrays = dict[str, np.ndarray]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. A dynamic axis is its symbolic name, or None if it has none."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...]


def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


def is_numpys_own(dtype: np.dtype) -> bool:
    """False for bfloat16 and the other types that ml_dtypes adds."""
    return dtype.type.__module__ == "numpy"


def is_mask(name: str) -> bool:
    """Whether an input is taken to hold only 0 and 1. ONNX has no better clue than its name."""
    return "mask" in name.lower()


def quoted(names: Any) -> str:
    return ", ".join(repr(name) for name in names)


def as_names(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def some_names(names: Iterable[str | None]) -> str:
    listed = list(dict.fromkeys(names))
    return quoted(listed[:3]) + f" and {len(listed) - 3} more" * (len(listed) > 3)


def by_name(inputs: Any, specs: Sequence[TensorSpec]) -> dict[str, Any]:
    """Key a call's arguments by input name, in the model's order."""
    if not isinstance(inputs, (dict, Mapping)):  # A dict is told apart much more quickly.
        if len(specs) == 1:
            return {specs[0].name: inputs}
        names = quoted(spec.name for spec in specs)
        raise InputError(f"The model has {len(specs)} inputs ({names}). Pass them by name.")
    named = {spec.name: inputs[spec.name] for spec in specs if spec.name in inputs}
    if not len(named) == len(specs) == len(inputs):
        missing = [spec.name for spec in specs if spec.name not in named]
        unknown = [name for name in inputs if name not in named]
        faults = [
            f"{kind} {quoted(names)}"
            for kind, names in (("missing", missing), ("unknown", unknown))
            if names
        ]
        raise InputError(
            f"Wrong input names: {'; '.join(faults)}. "
            f"Pass exactly {quoted(spec.name for spec in specs)}."
        )
    return named


def as_array(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Input {name!r} cannot be read as a host array ({error}). Pass a NumPy array."
        ) from error


def conform(spec: TensorSpec, value: Any) -> np.ndarray:
    """The value as an array of the input's type. Floats may round; nothing else may change."""
    array = value if type(value) is np.ndarray else as_array(spec.name, value)
    dtype = np.dtype(spec.dtype)
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biu" and not re.search("float|int", array.dtype.name):
        raise InputError(f"Input {spec.name!r} holds {array.dtype}. Pass {spec.dtype} numbers.")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        lost = (
            np.isfinite(array) != np.isfinite(converted) if is_float(dtype) else converted != array
        )
    if lost.any():
        raise lossy_conversion(spec, array[lost].flat[0])
    return converted


def conform_all(specs: Sequence[TensorSpec], inputs: Any) -> Arrays:
    named = by_name(inputs, specs)
    return {spec.name: conform(spec, named[spec.name]) for spec in specs}


def describe_arrays(arrays: Arrays) -> str:
    return ", ".join(f"{name!r} {array.dtype} {array.shape}" for name, array in arrays.items())


def lossy_conversion(spec: TensorSpec, value: Any) -> InputError:
    return InputError(
        f"Input {spec.name!r} takes {spec.dtype}, which cannot hold the value {value}. "
        f"Convert the data to {spec.dtype} yourself if that loss is intended."
    )
