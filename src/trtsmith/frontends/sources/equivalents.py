"""The functions that a user gives for their own operators, read from the option."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from trtsmith.core.files import existing_file, sha256
from trtsmith.errors import InputError
from trtsmith.formats.options.kinds import spell_function
from trtsmith.formats.records import OperatorRecord
from trtsmith.frontends.frameworks.opening import Functions, LiveFunction, Origin
from trtsmith.frontends.sources.detect import FACTORY
from trtsmith.graph.inlining import OnnxFunction
from trtsmith.graph.io import read_model

Equivalent = OnnxFunction | Origin | LiveFunction


def read_equivalents(given: Mapping[str, Any]) -> dict[str, Equivalent]:
    """Read ONNX functions. Python files are only looked for, and not run."""
    return {name: _read(name, function) for name, function in given.items()}


def _read(name: str, function: Any) -> Equivalent:
    if file := _onnx_file(function):
        if file.suffix.lower() == ".py":
            raise InputError(f"Name the function too: --operator {name}={file}:FUNCTION")
        return OnnxFunction.of(read_model(existing_file(file, f"function for {name}")), name)
    if isinstance(function, str | os.PathLike):
        place, _, attribute = os.fspath(function).rpartition(":")
        if place.lower().endswith(".py"):
            existing_file(place, f"function for {name}")
        return Origin("torch", "function", place, attribute)
    if hasattr(function, "to_function_proto"):  # As onnxscript's functions do.
        function = function.to_function_proto()
    if isinstance(function, onnx.FunctionProto):
        return OnnxFunction(ir.serde.deserialize_function(function))
    if isinstance(function, onnx.ModelProto):
        return OnnxFunction.of(ir.serde.deserialize_model(function), name)
    if not callable(function):
        raise InputError(
            f"A {type(function).__name__} cannot stand for {name}. Give a PyTorch function, an "
            "ONNX function or model, or the file of one."
        )
    return LiveFunction(function)


def _onnx_file(function: Any) -> Path | None:
    if not isinstance(function, str | os.PathLike):
        return None
    in_python = FACTORY.fullmatch(os.fspath(function)) and not os.path.exists(function)
    return None if in_python else Path(function)


def torch_functions(given: Mapping[str, Any]) -> Functions:
    equivalents = read_equivalents(given)
    return {n: None if isinstance(e, OnnxFunction) else e for n, e in equivalents.items()}


def files_named(given: Mapping[str, Any]) -> list[Path]:
    named = (os.fspath(each) for each in given.values() if isinstance(each, str | os.PathLike))
    files = (_onnx_file(text) or Path(text.rpartition(":")[0]) for text in named)
    return [file for file in files if file.is_file()]


def operator_records(given: Mapping[str, Any]) -> tuple[OperatorRecord, ...]:
    return tuple(
        OperatorRecord(name, spell_function(each), sha256([f]) if (f := _onnx_file(each)) else None)
        for name, each in given.items()
    )


def unchanged_files(records: Iterable[OperatorRecord]) -> dict[str, Path]:
    """Find the ONNX functions that are still as they were. Python is never run on this word."""
    files = ((each, _onnx_file(each.function)) for each in records if each.sha256)
    return {e.name: f for e, f in files if f and f.is_file() and sha256([f]) == e.sha256}
