"""Guards keep wide what needs it, and no more."""

import models
import numpy as np
import onnx_ir as ir
import pytest
from models import random

from trtsmith.graph.tidy import tidy
from trtsmith.passes.precision.cast import narrowable
from trtsmith.passes.precision.guards import guarded


def kept_wide(body, **weights):
    text = f"(float[N,T,16] x, bool[N,T,16] given) => (float[N,T,16] y) {{ s = Shape(x)  {body} }}"
    model, half = tidy(models.graph(text, **weights)), ir.DataType.FLOAT16
    return guarded(model, half).keys() & {node.name for node in narrowable(model, half)}


COUNTED = "n = Gather(s, one)  r = Range(zero, n, one)  u = Unsqueeze(r, last)"
CHOSEN = "bias = Where(seen, nothing, lowest)"
SCALED = "f = Cast<to=1>(seen)  off = Sub(all, f)  bias = Mul(off, lowest)"


@pytest.mark.parametrize("bias", [CHOSEN, SCALED])
@pytest.mark.parametrize(
    ("mask", "hides"),
    [
        ("seen = Expand(yes, s)", False),
        ("seen = ConstantOfShape<value = bool[1] {1}>(s)", False),
        (f"{COUNTED}  g = GreaterOrEqual(u, zero)  seen = And(g, yes)", False),
        (f"{COUNTED}  g = GreaterOrEqual(u, one)  seen = And(g, yes)", True),
        ("seen = And(given, yes)", True),
        ("seen = Expand(some, s)", True),
    ],
)
def test_a_softmax_stays_wide_only_behind_a_mask_that_can_hide(bias, mask, hides):
    wide = kept_wide(
        f"{mask}  {bias}  a = Add(x, bias)  y = Softmax(a)",
        yes=[True], some=np.arange(16) > 0, zero=0, one=1, last=[-1], nothing=0.0, all=1.0,
        lowest=np.finfo(np.float32).min,
    )  # fmt: skip
    assert ("y_node" in wide) == hides


def test_layers_on_positions_are_narrow_and_their_angles_wide():
    wide = kept_wide(
        f"""{COUNTED}  f = Cast<to=1>(u)  angle = MatMul(f, rates)  p = Sin(angle)
            q = MatMul(p, w)  k = MatMul(q, w)  y = Add(x, k)""",
        zero=0, one=1, last=[-1], rates=random(1, 16), w=random(16, 16),
    )  # fmt: skip
    assert wide == {"f_node", "angle_node", "p_node"}
