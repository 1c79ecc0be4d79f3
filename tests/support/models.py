"""Small ONNX models for the tests, written in ONNX's text form."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime


def random(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def proto(text, opset=17, **weights):
    """Each node is named after its output, so `a = Relu(x)` is the node `a_node`."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> g {text}')
    for name, value in weights.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    return model


def graph(text, opset=17, **weights):
    return ir.from_proto(proto(text, opset, **weights))


def save(text, path="model.onnx", opset=17, **weights):
    onnx.save(proto(text, opset, **weights), path)
    return Path(path)


def reference(path, **inputs):
    """The outputs of plain ONNX Runtime, with none of our code between."""
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return dict(
        zip([o.name for o in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def error(output, expected):
    assert output.shape == expected.shape
    expected = expected.astype(np.float64)
    return np.linalg.norm(output - expected) / np.linalg.norm(expected)


def mlp(path="model.onnx", batch="N", **changes):
    weights = {
        "w1": random(16, 32, seed=1, scale=0.25),
        "b1": random(32, seed=2, scale=0.1),
        "w2": random(32, 16, seed=3, scale=0.25),
    }
    return save(
        f"""(float[{batch},16] x) => (float[{batch},16] y) {{
            a = MatMul(x, w1)  b = Add(a, b1)  c = Relu(b)  y = MatMul(c, w2)
        }}""",
        path,
        **weights | changes,
    )


def residual_cnn(path="model.onnx"):
    return save(
        """(float[N,3,16,16] x) => (float[N,10] y) {
            a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w1, b)  r = Relu(a)
            c = Conv<pads=[1,1,1,1]>(r, w2, b)  s = Add(c, r)  t = Relu(s)
            p = GlobalAveragePool(t)  f = Flatten(p)  y = Gemm<transB=1>(f, w3)
        }""",
        path,
        w1=random(32, 3, 3, 3, seed=1, scale=0.2),
        w2=random(32, 32, 3, 3, seed=2, scale=0.06),
        w3=random(10, 32, seed=3, scale=0.2),
        b=random(32, seed=4, scale=0.1),
    )


def reflecting(path="model.onnx"):
    return save(
        """(float[N,3,H,W] x) => (float[N,3,H,W] y) {
            p = Pad<mode="reflect">(x, pads)  a = Conv(p, w1)  r = Relu(a)
            q = Pad<mode="reflect">(r, pads)  y = Conv(q, w2)
        }""",
        path,
        pads=[0, 0, 2, 2, 0, 0, 2, 2],
        w1=random(8, 3, 5, 5, seed=1, scale=0.1),
        w2=random(3, 8, 5, 5, seed=2, scale=0.1),
    )


def attention(path="model.onnx"):
    """Token ids and a mask in, with the mask applied as transformers does it."""
    return save(
        """(int64[N,T] ids, int64[N,T] mask) => (float[N,T,16] y, float[N,16] pooled) {
            e = Gather(table, ids)  k = Transpose<perm=[0,2,1]>(e)  s = MatMul(e, k)
            m = Cast<to=1>(mask)  u = Unsqueeze(m, axis)  off = Sub(one, u)  bias = Mul(off, lowest)
            masked = Add(s, bias)  p = Softmax(masked)  y = MatMul(p, e)
            pooled = ReduceMean<axes=[1], keepdims=0>(y)
        }""",
        path,
        table=random(50, 16, scale=0.4),
        axis=[1],
        one=1.0,
        lowest=np.finfo(np.float32).min,
    )


def overflowing(path="model.onnx"):
    """Values pass 65504 between two harmless products, with no telltale constant."""
    return save(
        """(float[N,16] x) => (float[N,16] y) {
            a = MatMul(x, w)  up = Mul(a, big)  upper = Mul(up, big)
            down = Div(upper, big)  lower = Div(down, big)  y = MatMul(lower, w)
        }""",
        path,
        w=random(16, 16, scale=0.25),
        big=1000.0,
    )
