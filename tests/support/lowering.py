"""Checks of a lowering: that it computes the same, that it builds, and that its engine is right."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

import trtsmith
from trtsmith.graph.passes import Context, operator_of
from trtsmith.graph.tidy import tidy
from trtsmith.passes.lowerings.applying import lower

_TF32_STEP = 2**-11
_NEWEST_OPSET = 28  # That ONNX Runtime reads. No form uses what is newer.
_TYPES = {"float32": "float", "float64": "double"}


def ints(count, low, high):
    """A strategy for a list of that many integers."""
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


def one_node(op, inputs, weights=None, *, outputs=("float",), opset=18, dynamic=True, **attributes):
    """A model of one node, such as "Col2Im" or "com.microsoft::Gelu", with outputs y0, y1...

    `inputs` gives each input's array in order, or None to leave it out. Those named in `weights`
    are constants. With `dynamic`, the others have no fixed sizes. Returns the model and its feeds.
    """
    domain, _, name = op.rpartition("::")
    given = {key: np.asarray(array) for key, array in inputs.items() if array is not None}
    feeds = {key: array for key, array in given.items() if key not in (weights or ())}
    results = [f"y{index}" for index in range(len(outputs))]
    taken = [key if key in given else "" for key in inputs]
    while taken and not taken[-1]:
        taken.pop()
    attributes = {key: value for key, value in attributes.items() if value is not None}
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(name, taken, results, "node", domain=domain, **attributes)],
        "g",
        [
            onnx.helper.make_tensor_value_info(
                key,
                ir.DataType.from_numpy(array.dtype),
                [f"{key}_{axis}" for axis in range(array.ndim)] if dynamic else array.shape,
            )
            for key, array in feeds.items()
        ],
        [
            onnx.helper.make_tensor_value_info(
                key, getattr(onnx.TensorProto, _TYPES.get(str(kind), str(kind)).upper()), None
            )
            for key, kind in zip(results, outputs, strict=True)
        ],
        [ir.to_proto(ir.tensor(given[key], name=key)) for key in given if key not in feeds],
    )
    opsets = [onnx.helper.make_opsetid(*pair) for pair in {domain: 1, "": opset}.items()]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def run(model, feeds):
    """The outputs of plain ONNX Runtime, with no fusions."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def evaluate(model, feeds):
    """The outputs of onnx's own evaluator."""
    return ReferenceEvaluator(model).run(None, feeds)


def lowered(model, *operators, profiles=()):
    """The model with every node of these operators lowered. By default, its first node's."""
    graph = tidy(ir.from_proto(model), profiles)
    operators = operators or [operator_of(ir.from_proto(model).graph[0])]
    names = {node.name for node in graph.graph.all_nodes() if operator_of(node) in operators}
    graph = (edit := lower(graph, Context(names, profiles))).model
    assert names and {*edit.nodes} == names, "a rule did not apply"
    graph.opset_imports[""] = min(graph.opset_imports[""], _NEWEST_OPSET)
    return ir.to_proto(graph)


def assert_close(outputs, expected, tolerance):
    for output, wanted in zip(outputs, map(np.asarray, expected), strict=True):
        assert output.shape == wanted.shape
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(output, wanted)
        else:
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(output, wanted, rtol=0, atol=tolerance * scale)


def assert_same(model, feeds, *operators, oracle=run, tolerance=1e-5, profiles=()):
    """Require the lowered model to give what `oracle` does for the original. No TensorRT runs."""
    outputs = run(lowered(model, *operators, profiles=profiles), feeds)
    assert_close(outputs, oracle(model, feeds), tolerance)


def assert_builds(model, feeds=None, **options):
    """Build it as a user does. With a GPU, the engine is executed and verified on the way.

    Without `shapes` or `batch`, the shapes are those of the feeds, which are also the data.
    """
    onnx.save(model, "lowered.onnx")
    if feeds is not None:
        options.setdefault("data", feeds)
        if "batch" not in options:
            options.setdefault("shapes", {name: array.shape for name, array in feeds.items()})
    result = trtsmith.build("lowered.onnx", "lowered.engine", **{"exact_budget": 0} | options)
    assert result.verification.passed
    return result


def assert_executes(model, feeds, *, oracle=run, tolerance=1e-4, **options):
    """For a `gpu` test: build in FP32, run the engine, and hold it to `oracle`.

    RTX rounds the operands of an FP32 product to TF32, so a form with one is held to that.
    """
    result = assert_builds(model, feeds, **{"precision": "fp32", "save_onnx": "g.onnx"} | options)
    assert result.verification.engine_executed
    operators = {node.op_type for node in ir.load("g.onnx").graph.all_nodes()}
    if "RTX" in result.tensorrt and operators & {"Conv", "Einsum", "Gemm", "MatMul"}:
        tolerance = max(tolerance, 2 * _TF32_STEP)
    with trtsmith.load(result.path) as engine:
        assert_close(list(engine(feeds).values()), oracle(model, feeds), tolerance)
    return result
