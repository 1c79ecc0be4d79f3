"""Getting an ONNX model running: on ONNX Runtime or, failing that, on onnx's own evaluator."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from trtsmith.core import commands
from trtsmith.core.files import scratch_folder
from trtsmith.core.resources import usable_cores
from trtsmith.errors import InputError
from trtsmith.graph import io
from trtsmith.graph.describe import every_node
from trtsmith.runtime.onnxruntime.lent_weights import lend

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
SILENT = 4  # Failures arrive as exceptions; ONNX Runtime would also print them.
TITLE = f"ONNX Runtime {onnxruntime.__version__}"
_LACKING = "NOT_IMPLEMENTED|till opset|not supported|MLDataType"


class Unrunnable(InputError):
    """Nothing here but TensorRT could run the graph."""


@contextlib.contextmanager
def users_graph(is_source: bool = True) -> Iterator[None]:
    """Give a refusal the advice for a graph that the user wrote. Any other is trtsmith's own."""
    try:
        yield
    except Unrunnable as error:
        refusal = error.__cause__
        assert isinstance(refusal, Exception)
        others = "; or give outputs that you trust with --data and --reference" if is_source else ""
        if operator := unknown_operator(refusal):
            first = "Give" if is_source else "Export the model again, and give"
            flag = f"--operator {commands.quote(operator)}=FILE.py:FUNCTION"
            advice = f"{first} an equivalent with {flag}{others}."
        elif re.search(f"{_LACKING}|IR version", str(refusal)):
            advice = f"Try a newer onnxruntime{others}."
        else:
            advice = "The graph is invalid. Export it again, or mend that node."
        raise Unrunnable(f"{TITLE} cannot load the model: {reason(refusal)} {advice}") from refusal


def unknown_operator(refusal: object) -> str | None:
    """Name the operator that ONNX Runtime has never heard of, as --operator takes it."""
    if found := re.search(r"([\w.-]*):(\w+)\(-?\d+\) is not a registered", str(refusal)):
        return f"{found[1]}::{found[2]}" if found[1] else found[2]
    found = re.search(r"No Op registered for (\w+)", str(refusal))
    return found[1] if found else None


def literal_options() -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = SILENT
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # In the graph's own order, each weight is cast when it is needed, and not all at the start.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    if (cores := usable_cores()) < (os.cpu_count() or 1):  # By itself it counts the host's.
        options.intra_op_num_threads = cores
    options.enable_cpu_mem_arena = False  # It never gives back the memory of the largest call.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_prepacking", "1")  # It copies the weights.
    return options


def open_session(
    model: ir.Model, path: Path | None, unfused: bool, gpu: int | None, judging: bool
) -> tuple[Any, str]:
    """Open a session, and say what it runs on. Only for `judging` is the evaluator quick enough."""
    if unfused and gpu is None and path is None and (session := _borrowing(model)):
        return session, f"{TITLE}, {CPU}"
    options = literal_options() if unfused else onnxruntime.SessionOptions()
    options.log_severity_level = SILENT
    providers: list[Any] = [CPU]
    if gpu is not None and CUDA in onnxruntime.get_available_providers():
        providers.insert(0, (CUDA, {"device_id": gpu}))
    readable: ir.Model | None = model
    while readable is not None:
        try:
            session = _load(readable, path, options, providers)
        except InputError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class.
            # It refuses some links to weights, so a file that fails is tried again from memory.
            refusal, readable, path = error, model if path else _older(readable, str(error)), None
        else:
            opset = readable.opset_imports.get("")
            older = f", as opset {opset}" if opset != model.opset_imports.get("") else ""
            return session, f"{TITLE}, {session.get_providers()[0]}{older}"
    if judging and re.search(_LACKING, str(refusal)):
        with contextlib.suppress(Exception):
            return _Evaluator(model), f"the evaluator of onnx {onnx.__version__}, as {TITLE} cannot"
    raise Unrunnable(
        f"{TITLE} cannot load a graph that trtsmith made from the model: {reason(refusal)} "
        "That is a fault of trtsmith: please report it. Meanwhile, try another --precision, or "
        "give an equivalent of that node's operator with --operator."
    ) from refusal


def _borrowing(model: ir.Model) -> Any:
    """Open a session on the model's own weights. It has no fusions, which might change them."""
    with contextlib.suppress(Exception):  # The usual way then mends the fault, or explains it.
        if loan := lend(model):
            options = literal_options()
            options.add_external_initializers(list(loan.weights), list(loan.weights.values()))
            session = onnxruntime.InferenceSession(
                loan.graph, options, [CPU], enable_fallback=False
            )
            session.lent_weights = loan.weights
            return session
    return None


def _load(model: ir.Model, path: Path | None, options: Any, providers: list[Any]) -> Any:
    with scratch_folder() as folder:
        if path is None and io.weight_bytes(model) > io.SCRATCH_INLINE_LIMIT:
            io.write_model(model, path := Path(folder, "graph.onnx"), io.SCRATCH_INLINE_LIMIT)
        source = str(path) if path else io.serialise(model)
        return onnxruntime.InferenceSession(source, options, providers, enable_fallback=False)


def _older(source: ir.Model, refusal: str) -> ir.Model | None:
    """Return the model under the newest version that was asked for, if no operator changes."""
    model, opset = source.clone(), source.opset_imports.get("", 0)
    if (newest := re.search(r"max supported IR version: (\d+)", refusal)) and (
        int(newest[1]) < model.ir_version
    ):
        model.ir_version = int(newest[1])
        return model
    newest = re.search(r"domain (?:ai\.onnx)? ?is till opset (\d+)", refusal)
    if not newest or int(newest[1]) >= opset:
        return None
    for imports in (model.opset_imports, *(f.opset_imports for f in model.functions.values())):
        imports[""] = int(newest[1])
    for operator in {node.op_type for node in every_node(model) if not node.domain}:
        if not onnx.defs.has(operator) or not _same(operator, opset, int(newest[1])):
            return None
    return model


def _same(operator: str, new: int, old: int) -> bool:
    """Tell whether the new version of an operator only admits more types, as most do."""
    try:
        schemas = [onnx.defs.get_schema(operator, version) for version in (new, old)]
    except onnx.defs.SchemaError:
        return False
    return len({(s.doc, *sorted(s.attributes), *(i.name for i in s.inputs)) for s in schemas}) == 1


class _Evaluator:
    def __init__(self, model: ir.Model) -> None:
        from onnx.reference import ReferenceEvaluator

        self._evaluator = ReferenceEvaluator(onnx.load_model_from_string(io.serialise(model)))

    def run(self, names: list[str], feeds: dict[str, Any], _: Any) -> list[np.ndarray]:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            copies = {name: array.copy() for name, array in feeds.items()}
            return [np.asarray(array) for array in self._evaluator.run(names, copies)]


def reason(error: Exception) -> str:
    """Return ONNX Runtime's message, without its status code and C++ source location."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(r"/onnxruntime_src/\S+ .*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    return " ".join(text.split())[:600].rstrip(".") + "."
