"""Brings a caller's arrays into line with the tensors that a model takes."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from trtsmith.core.tensors import TensorSpec, by_name
from trtsmith.errors import InputError

Arrays = dict[str, np.ndarray]


def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


def is_finite(array: np.ndarray) -> bool:
    return not is_float(array.dtype) or bool(np.isfinite(array).all())


def load_dtype(name: str) -> None:
    """Have NumPy take this name. Teaching it bfloat16 and such is slow, so it waits until now."""
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401


def is_numpys_own(dtype: np.dtype) -> bool:
    """Return false for bfloat16 and the other types that ml_dtypes adds."""
    return dtype.type.__module__ == "numpy"


def as_array(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Input {name!r} cannot be read as a host array ({error}). Pass a NumPy array."
        ) from error


def conform(spec: TensorSpec, value: Any) -> np.ndarray:
    """Convert the value to the input's type. Floats may round; nothing else may change."""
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


def pixel_values(processor: Any, picture: Any) -> np.ndarray:
    """Return what an image processor of transformers makes of one picture, channels first."""
    found = np.asarray(processor(picture)["pixel_values"], np.float32)
    if found.ndim != 4 or len(found) != 1 or found.shape[1] > 4:
        raise ValueError(f"it makes patches, tiles or frames of shape {found.shape}")
    return found[0]


def digest_of(sets: Iterable[Arrays]) -> str:
    digest = hashlib.sha256()
    for name, array in (item for arrays in sets for item in arrays.items()):
        digest.update(repr((name, array.dtype.name, array.shape)).encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
