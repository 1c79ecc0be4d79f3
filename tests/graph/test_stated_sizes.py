"""The sizes that are stated where ONNX infers none."""

import re

import models
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from models import random

from trtsmith.graph.sizes import state_sizes
from trtsmith.graph.tidy import tidy, with_outputs
from trtsmith.runtime.onnxruntime.runner import OnnxRunner

# Each takes and gives four axes, the way TorchScript spells it. a, b, c and d are the input's sizes.
STEPS = [
    "t = Concat<axis=0>(a, rest, c, d)  OUT = Reshape(IN, t)",
    "t = Concat<axis=0>(a, d, b, rest)  OUT = Reshape(IN, t)",
    "t = Concat<axis=0>(rest, one, c, d)  OUT = Reshape(IN, t)",
    "t = Concat<axis=0>(zero, one, rest, d)  OUT = Reshape(IN, t)",
    "t = Concat<axis=0>(first, rest, one, d)  OUT = Reshape(IN, t)",
    "t = Mul(a, b)  u = Concat<axis=0>(t, one, rest, d)  OUT = Reshape(IN, u)",
    "OUT = Transpose<perm=[0,3,1,2]>(IN)",
    """t = Concat<axis=0>(a, rest, c, d)  u = Equal(t, rest)  v = Where(u, one, t)
       w = Expand(token, v)  OUT = Concat<axis=1>(w, IN)""",
    """t = Sub(five, d)  u = Cast<to=1>(t)  v = Clip(u, none)  w = Cast<to=7>(v)
       p = Concat<axis=0>(zeros, w)  OUT = Pad(IN, p)""",
]
NUMBERS = dict(zero=[0], one=[1], two=[2], three=[3], five=[5], rest=[-1], zeros=[0] * 7, none=0.0)
_SIZES = "s = Shape(IN)  a = Gather(s, zero)  b = Gather(s, one)  c = Gather(s, two)  d = Gather(s, three)"


def chain(steps, axes):
    body = "x0 = Neg(x)  all = Shape(x)  first = Gather(all, zero)"
    for index, step in enumerate(steps):
        own = re.sub(r"\b[abcdstuvwp]\b", rf"\g<0>{index}", f"{_SIZES}  {step}")
        body += "  " + own.replace("IN", f"x{index}").replace("OUT", f"x{index + 1}")
    text = f"(float[{axes}] x) => (float[A,B,C,D] y) {{ {body}  y = Neg(x{len(steps)}) }}"
    model = tidy(models.graph(text, **NUMBERS, token=np.ones((1, 1, 1, 1), np.float32)))
    state_sizes(model)
    return model


@settings(max_examples=60)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=5), st.sampled_from(["3", "T", "N"]))
def test_stated_sizes_are_those_of_every_run(steps, width):
    model = chain(steps, f"N,4,2,{width}")
    stated = {v.name: v.shape for node in model.graph for v in node.outputs if v.name[0] in "xy"}
    if width == "3":
        assert all(isinstance(size, int) for shape in stated.values() for size in shape[1:])
    plain = tidy(model)
    values = [v for node in plain.graph for v in node.outputs if v.name in stated]
    runner = OnnxRunner(with_outputs(plain, values), literal=True)
    for batch, free in ((1, 1), (2, 7), (6, 4)):
        named = {"N": batch, "T": free}
        for name, array in runner(random(batch, 4, 2, named.get(width, 3))).items():
            for size, real in zip(stated[name], array.shape, strict=True):
                assert real == (
                    size if isinstance(size, int) else named.setdefault(size.value, real)
                )
