"""The rule that turns the halves of a head, where a model turns neighbouring values."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import random
from rewriting import PRECISIONS, rewritten

SIZE, TOKENS = 8, 5
STACK = """{0}n = Neg({0}o)  {0}u = Unsqueeze({0}n, last)  {0}w = Unsqueeze({0}e, last)
    {0}c = Concat<axis=-1>({0}u, {0}w)  {0}z = Shape({0}p)  {0}r = Reshape({0}c, {0}z)"""
PICKS = [  # From `p` to its even values `e` and its odd ones `o`.
    "{0}e = Slice({0}p, zero, end, last, two)  {0}o = Slice({0}p, one, end, last, two)",
    "{0}f = Reshape({0}p, pairs)  {0}e = Gather<axis=4>({0}f, first)  {0}o = Gather<axis=-1>({0}f, second)",
    """{0}f = Reshape({0}p, pairs)  {0}i, {0}j = Split<axis=-1>({0}f, ones)
       {0}e = Squeeze({0}i, last)  {0}o = Squeeze({0}j, last)""",
]
WRONG_PICKS = [
    "{0}o = Slice({0}p, zero, end, last, two)  {0}e = Slice({0}p, one, end, last, two)",
    "{0}e = Slice({0}p, zero, half, last)  {0}o = Slice({0}p, half, end, last)",
]
CUTS = [  # From `h` to the part `p` that turns, and from its result `t` to the whole.
    ("{0}p = Identity({0}h)", "{0} = Identity({0}t)"),
    (
        "{0}p = Slice({0}h, zero, turned, last)  {0}l = Slice({0}h, turned, end, last)",
        "{0} = Concat<axis=-1>({0}t, {0}l)",
    ),
    ("{0}p, {0}l = Split<axis=3>({0}h, parts)", "{0} = Concat<axis=3>({0}t, {0}l)"),
]
NORMS = {  # From `g` to `h`, and whether the order of a head's values is nothing to that.
    "{0}h = Identity({0}g)": True,
    "{0}h = LayerNormalization({0}g, gains, shifts)": True,
    """{0}s = Mul({0}g, {0}g)  {0}m = ReduceMean<axes=[-1]>({0}s)  {0}q = Sqrt({0}m)
       {0}d = Div({0}g, {0}q)  {0}h = Mul(gains, {0}d)""": True,
    "{0}h = CumSum({0}g, third)": False,
    "{0}h = Gather<axis=3>({0}g, backwards)": False,
}
PROJECTIONS = [
    " ".join(
        f"""{n}0 = MatMul(x, w{n})  {n}1 = Add({n}0, b{n})  {n}2 = Reshape({n}1, heads)
        {n}g = Transpose<perm=[0,2,1,3]>({n}2)"""
        for n in "qkv"
    ),
    """p = MatMul(x, packed)  r = Reshape(p, three)  t = Transpose<perm=[2,0,3,1,4]>(r)
    qg = Gather(t, first)  kg = Gather(t, second)  vg = Gather(t, third_of_three)""",
]
TABLES = [  # Only the first is stored.
    "cos = Cos(angles)  sin = Sin(angles)",
    """real = ReduceMax<keepdims=0>(x)
    moved = Add(angles, real)  cos = Cos(moved)  sin = Sin(moved)""",
]


def turns_halves(
    pick=PICKS[0],
    cut=CUTS[0],
    norm="{0}h = Identity({0}g)",
    projection=PROJECTIONS[0],
    table=TABLES[0],
    precision=("fp32", 1e-5),
    end="y = MatMul(o, wo)",
):
    turn = "{0}a = Mul({0}p, cos)  {0}b = Mul({0}r, sin)  {0}t = Add({0}a, {0}b)"
    steps = "  ".join((norm, cut[0], pick, STACK, turn, cut[1]))
    width, turned = 2 * SIZE, SIZE if cut is CUTS[0] else SIZE // 2
    text = f"""(float[3,{TOKENS},{width}] x) => (float[A,B,C] y) {{
        {table}  {projection}  {steps.format("q")}  {steps.format("k")}
        keys = Transpose<perm=[0,1,3,2]>(k)  scores = MatMul(q, keys)  shares = Softmax(scores)
        mixed = MatMul(shares, vg)  joined = Transpose<perm=[0,2,1,3]>(mixed)
        o = Reshape(joined, whole)  {end}
    }}"""
    weights = {f"w{n}": random(width, width, seed=ord(n), scale=0.1) for n in "qkvo"}
    weights |= {f"b{n}": random(width, seed=ord(n), scale=0.3) for n in "qkv"}
    weights |= dict(packed=random(width, 3 * width, scale=0.1), angles=random(TOKENS, turned))
    weights |= dict(gains=random(SIZE, scale=0.5), shifts=random(SIZE, seed=2, scale=0.2))
    sizes = dict(zero=[0], one=[1], two=[2], end=[99], last=[-1], ones=[1, 1], first=0, second=1)
    sizes |= dict(third=3, third_of_three=2, backwards=[*range(SIZE)][::-1], half=[turned // 2])
    sizes |= dict(turned=[turned], parts=[turned, SIZE - turned], pairs=[3, 2, TOKENS, -1, 2])
    sizes |= dict(heads=[3, -1, 2, SIZE], three=[3, -1, 3, 2, SIZE], whole=[3, TOKENS, width])
    x = random(3, TOKENS, width)
    result = rewritten("rotary-halves", text, x, precision, **weights, **sizes)
    stacked = [n for n in result.graph if n.op_type == "Concat" and len(n.outputs[0].shape) == 5]
    return not stacked


@settings(max_examples=60)
@given(*map(st.sampled_from, (PICKS, CUTS, list(NORMS), PROJECTIONS, TABLES)), PRECISIONS)
def test_rotary_halves(pick, cut, norm, projection, table, precision):
    assert turns_halves(pick, cut, norm, projection, table, precision) == (
        NORMS[norm] and table == TABLES[0]
    )


@pytest.mark.parametrize("pick", WRONG_PICKS)
def test_what_only_looks_like_a_turn_stays(pick):
    assert not turns_halves(pick)


@pytest.mark.parametrize("read", ["qg", "k", "qr", "qo"])
def test_heads_that_something_else_reads_keep_their_order(read):
    end = f"""u = MatMul(o, wo)  ahead = CumSum({read}, third)  m = ReduceMax<keepdims=0>(ahead)
        y = Add(u, m)"""
    assert not turns_halves(end=end)
