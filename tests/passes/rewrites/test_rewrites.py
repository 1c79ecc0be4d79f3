"""Each rule leaves the function of the graph as it was."""

import math

import models
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from models import random
from rewriting import count, pairs, rewritten, rewritten_nodes

from trtsmith.graph.tidy import tidy
from trtsmith.passes.precision.typing import in_precision
from trtsmith.passes.rewrites import apply_rewrites, default_rewrites, rewrites
from trtsmith.runtime.onnxruntime.runner import OnnxRunner


@given(
    st.integers(1, 6),
    st.integers(2, 4),
    pairs(2, 7),
    pairs(0, 3),
    pairs(0, 3),
    pairs(4, 6),
    st.booleans(),
)
def test_space_to_depth(channels, stride, kernel, before, after, blocks, bias):
    rewritten_nodes(
        "space-to-depth",
        f"y = Conv<strides={[stride] * 2}, pads={before + after}>(x, w{', b' * bias})",
        random(2, channels, *(stride * count for count in blocks)),
        w=random(5, channels, *kernel),
        b=random(5),
    )


def test_space_to_depth_takes_stems_and_nothing_else():
    def applies(channels, size, attributes=""):
        body = f"y = Conv<strides=[2,2], pads=[3,3,3,3]{attributes}>(x, w)"
        x, w = random(1, channels, size, size), random(8, channels, 7, 7)
        return rewritten_nodes("space-to-depth", body, x, w=w) == ["y_node"]

    assert applies(3, 16)
    assert not (applies(16, 16) or applies(3, 15) or applies(3, 16, ", dilations=[2,2]"))


@settings(max_examples=30)
@given(st.integers(1, 3), st.integers(7, 20), st.integers(7, 45), pairs(0, 9), st.integers(45, 99))
def test_framed_stem(channels, stride, taps, pads, length):
    body = f"y = Conv<strides=[{stride}], pads={pads}>(x, w, b)"
    text = f"(float[N,{channels},T] x) => (float[N,16,S] y) {{ {body} }}"
    weights = dict(w=random(16, channels, taps), b=random(16))
    for precision in ("fp32", 1e-5), ("fp16", 5e-3):
        result = rewritten("framed-stem", text, random(2, channels, length), precision, **weights)
        applies = precision[0] == "fp16" and channels < 3 and 8 <= stride <= taps
        assert count(result, "Reshape") == applies


@given(st.integers(2, 3), st.integers(2, 3), st.integers(0, 1), pairs(2, 5), st.booleans())
def test_transposed_convolution(kernel, stride, pad, size, bias):
    changed = rewritten_nodes(
        "transposed-convolution",
        f"y = ConvTranspose<strides={[stride] * 2}, pads={[pad] * 4}>(x, w{', b' * bias})",
        random(2, 3, *size),
        w=random(3, 5, kernel, kernel),
        b=random(5),
    )
    assert bool(changed) == (kernel == stride and not pad)


@given(st.integers(2, 8), st.integers(0, 8), st.integers(0, 2), st.integers(3, 6))
def test_sub_pixel_1d(stride, longer, pad, length):
    body = f"y = ConvTranspose<strides=[{stride}], pads={[pad] * 2}>(x, w, b)"
    weights = dict(w=random(3, 5, stride + longer), b=random(5))
    changed = rewritten_nodes("sub-pixel-1d", body, random(2, 3, length), **weights)
    assert bool(changed) == bool(longer)


@given(
    st.sampled_from(["asymmetric", "half_pixel", "align_corners"]),
    st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    st.sampled_from([", scales", ", , sizes"]),
    pairs(1, 5),
    st.booleans(),
)
def test_upsampled_convolution(transformation, rounding, target, size, bias):
    changed = rewritten_nodes(
        "upsampled-convolution",
        f"""u = Resize<coordinate_transformation_mode="{transformation}", nearest_mode="{rounding}">
                (x, {target})
            y = Conv<pads=[1,1,1,1]>(u, w{", b" * bias})""",
        random(2, 3, *size),
        scales=np.float32([1, 1, 2, 2]),
        sizes=[2, 3, 2 * size[0], 2 * size[1]],
        w=random(4, 3, 3, 3),
        b=random(4),
    )
    assert changed or (transformation, rounding) != ("asymmetric", "floor")


@settings(max_examples=8)
@given(st.sampled_from([32, 40]), pairs(128, 131), st.booleans())
def test_paired_columns(channels, size, bias):
    changed = rewritten_nodes(
        "paired-columns",
        f"y = Conv<pads=[1,1,1,1]>(x, w{', b' * bias})",
        random(2, channels, *size),
        w=random(32, channels, 3, 3),
        b=random(32),
    )
    assert bool(changed) == (size[1] % 2 == 0)


@settings(max_examples=25)
@given(st.sampled_from([1, 16, 24, 32, 40]), st.integers(3, 11), pairs(0, 5), st.integers(0, 7))
def test_paired_columns_in_1d_at_any_length(filters, taps, pads, more):
    x, weights = random(2, 8, 128 * 128 + more), dict(w=random(filters, 8, taps), b=random(filters))
    for length in (x.shape[2], "T"):
        text = f"(float[N,8,{length}] x) => (float[N,C,L] y) {{ y = Conv<pads={pads}>(x, w, b) }}"
        result = rewritten("paired-columns", text, x, ("fp32", 1e-5), **weights)
        assert bool(count(result, "Transpose")) == (filters <= 32)


@given(pairs(0, 3), pairs(0, 3), st.sampled_from(["", ", zero", ", one"]), st.booleans())
def test_folded_padding(before, after, filling, reflects):
    mode = '<mode="reflect">' * reflects
    body = f"p = Pad{mode}(x, widths{filling})  y = Conv<pads=[1,0,0,2], strides=[2,1]>(p, w)"
    numbers = dict(widths=[0, 0, *before, 0, 0, *after], zero=0.0, one=1.0, w=random(4, 3, 3, 3))
    changed = rewritten_nodes("folded-padding", body, random(2, 3, 6, 7), **numbers)
    assert bool(changed) == (not reflects and filling != ", one")


@given(st.integers(28, 130), pairs(0, 64), st.sampled_from([8, 16]), st.booleans())
def test_split_kernel(taps, pads, width, bias):
    body = f"y = Conv<group=2, pads={pads}>(x, w{', b' * bias})"
    x, w = random(2, 2 * width, 140), random(6, width, taps)
    changed = rewritten_nodes("split-kernel", body, x, w=w, b=random(6))
    assert bool(changed) == (taps > 31 and width == 16)


@given(st.sampled_from([1, 3]), st.sampled_from(["LeakyRelu(a)", "Identity(a)"]), st.booleans())
def test_shared_input(kernel, activation, bias):
    body = f"""a = Conv<pads=[1,1,1,1]>(x, first{", b" * bias})  r = {activation}
        xr = Concat<axis=1>(x, r)  c = Conv<pads={[kernel // 2] * 4}>(xr, second, b)  s = Relu(c)
        xrs = Concat<axis=1>(x, r, s)  d = Conv(xrs, third)  t = Relu(d)
        all = Concat<axis=1>(x, r, s, t)  e = Conv(all, fourth, b)  y = Add(e, a)"""
    weights = dict(first=random(20, 6, 3, 3), second=random(20, 26, kernel, kernel), b=random(20))
    weights |= dict(third=random(20, 46, 1, 1), fourth=random(20, 66, 1, 1))
    changed = rewritten_nodes("shared-input", body, random(2, 6, 5, 4), **weights)
    assert changed == (["c_node", "e_node"] if kernel == 3 else ["d_node"])


@given(st.integers(1, 16), st.integers(1, 2), pairs(1, 5))
def test_weighted_sum(channels, filters, size):
    body = "p = Softmax<axis=1>(x)  y = Conv(p, w)"
    x, w = random(2, channels, *size), random(filters, channels, 1, 1)
    assert bool(rewritten_nodes("weighted-sum", body, x, w=w)) == (filters == 1)


@given(st.integers(1, 9), pairs(1, 2), pairs(0, 2))
def test_channel_padding(channels, strides, pads):
    body = f"y = Conv<strides={strides}, pads={pads + pads[::-1]}>(x, w, b)"
    x, w = random(2, channels, 5, 6), random(4, channels, 3, 3)
    changed = rewritten_nodes("channel-padding", body, x, w=w, b=random(4))
    assert bool(changed) == (channels in (3, 5, 6, 7))


def rewritten_group_norms(rule, groups, members, size, **options):
    return rewritten_nodes(
        rule,
        """g = Reshape(x, grouped)  n = InstanceNormalization<epsilon=0.1>(g, ones, zeros)
           s = Shape(x)  r = Reshape(n, s)  m = Mul(r, scale)  y = Add(m, shift)""",
        3 + random(2, groups * members, *size),
        grouped=[0, groups, -1],
        ones=np.ones(groups),
        zeros=np.zeros(groups),
        scale=random(groups * members, 1, 1, seed=1),
        shift=random(groups * members, 1, 1, seed=2),
        **options,
    )


@given(st.integers(1, 4), st.integers(2, 8), pairs(1, 8))
def test_group_norm(groups, members, size):
    changed = rewritten_group_norms("group-norm", groups, members, size)
    assert bool(changed) == (members in (3, 5, 6, 7) and size[0] % (4 if members == 3 else 2) == 0)


@given(st.integers(1, 4), st.integers(1, 8), pairs(1, 4), st.sampled_from([17, 18]))
def test_small_group_norm(groups, members, halves, opset):
    size = [2 * half for half in halves]
    changed = rewritten_group_norms("small-group-norm", groups, members, size, batch=2, opset=opset)
    assert bool(changed) == (members * size[0] * size[1] % 16 == 0)


def per_axis(rank, low, high):
    return st.lists(st.integers(low, high), min_size=rank, max_size=rank)


@given(st.integers(1, 3), st.booleans(), st.booleans(), st.data())
def test_transposed_convolutions_of_any_rank(rank, apart, bias, data):
    strides, size = data.draw(per_axis(rank, 1, 3)), data.draw(per_axis(rank, 3, 4))
    kernel = strides if apart else data.draw(per_axis(rank, 1, 5))
    pads = [0] * 2 * rank if apart else data.draw(per_axis(2 * rank, 0, 1))
    extra = [0 if apart else data.draw(st.integers(0, step - 1)) for step in strides]
    changed = rewritten_nodes(
        "transposed-convolution" if apart else "sub-pixel",
        f"y = ConvTranspose<strides={strides}, pads={pads}, output_padding={extra}>(x, w{', b' * bias})",
        random(2, 3, *size),
        w=random(3, 5, *kernel),
        b=random(5),
    )
    assert changed or max(strides) == 1 or any(extra) or (kernel == strides and not apart)


@given(
    st.sampled_from(["dense-groups", "wide-groups"]),
    st.sampled_from([(64, 1, 1), (64, 1, 2), (16, 4, 3), (12, 8, 8)]),
    st.integers(1, 2),
    st.data(),
)
def test_merged_groups(rule, layout, rank, data):
    groups, width, filters = layout
    strides, dilations = (data.draw(per_axis(rank, 1, 2)) for _ in range(2))
    assert rewritten_nodes(
        rule,
        f"y = Conv<group={groups}, strides={strides}, dilations={dilations}, pads={data.draw(per_axis(2 * rank, 0, 2))}>(x, w, b)",
        random(2, groups * width, *[6] * rank),
        w=random(groups * filters, width, *[3] * rank),
        b=random(groups * filters),
    )


@given(st.integers(16, 19), st.integers(1, 3), st.integers(1, 2), pairs(0, 9), st.booleans())
def test_grouped_product(kernel, stride, dilation, pads, bias):
    assert rewritten_nodes(
        "grouped-product",
        f"y = Conv<group=3, strides=[{stride}], dilations=[{dilation}], pads={pads}>(x, w{', b' * bias})",
        random(2, 24, 41),
        w=random(6, 8, kernel),
        b=random(6),
    )


@given(pairs(8, 9), pairs(2, 3), per_axis(4, 0, 9), st.booleans())
def test_shifted_sums(dilations, kernel, pads, bias):
    assert rewritten_nodes(
        "shifted-sums",
        f"y = Conv<dilations={dilations}, pads={pads}>(x, w{', b' * bias})",
        random(2, 5, 20, 21),
        w=random(2, 5, *kernel),
        b=random(2),
    )


@given(st.sampled_from([(3, 6), (6, 3)]), st.sampled_from([5, 7, 9]), st.booleans(), pairs(3, 4))
def test_blocked_convolution(channels, kernel, padded, blocks):
    changed = rewritten_nodes(
        "blocked-convolution",
        f"y = Conv<pads={[kernel // 2 * padded] * 4}>(x, w, b)",
        random(2, channels[0], *(4 * count for count in blocks)),
        w=random(channels[1], channels[0], kernel, kernel),
        b=random(channels[1]),
    )
    assert bool(changed) == (padded or kernel != 7)


def test_no_rule_that_may_lose_is_a_default():
    assert {*default_rewrites("sm90")} == {
        n for n, each in rewrites().items() if not each.timed_only
    }


@given(
    st.integers(1, 4),
    st.sampled_from([(1, 2, 2), (2, 2, 2), (2, 4, 4)]),
    st.integers(1, 3),
    pairs(4, 7),
    st.integers(0, 3),
)
def test_space_to_depth_of_a_video(channels, strides, depth, kernel, pad):
    body = f"y = Conv<strides={[*strides]}, pads={[depth // 2, pad, pad] * 2}>(x, w, b)"
    x, w = random(2, channels, 4, 8, 12), random(5, channels, depth, *kernel)
    changed = rewritten_nodes("space-to-depth", body, x, w=w, b=random(5))
    assert changed or (depth, kernel, pad) != (3, [7, 7], 3)


@given(st.integers(1, 20), st.sampled_from([2, 6, 23, 32]), st.integers(1, 2), st.integers(1, 2))
@example(8, 23, 1, 1)
def test_small_groups(width, groups, times, stride):
    body = f"y = Conv<group={groups}, strides={[stride] * 2}, pads=[1,1,1,1]>(x, w, b)"
    filters = groups * width * times
    x, w = random(2, groups * width, 4, 5), random(filters, width, 3, 3)
    changed = rewritten_nodes("small-groups", body, x, w=w, b=random(filters))
    assert not changed or 1 < width < 16
    assert changed or (width, groups) not in {(4, 32), (8, 2), (8, 23)}


@given(st.lists(st.integers(1, 2), min_size=1, max_size=3), st.integers(0, 1), st.booleans())
def test_single_pixel(sizes, pad, bias):
    body = f"y = Conv<pads={[pad] * 2 * len(sizes)}>(x, w{', b' * bias})"
    x, w = random(2, 6, *sizes), random(5, 6, *[1] * len(sizes))
    changed = rewritten_nodes("single-pixel", body, x, w=w, b=random(5))
    assert bool(changed) == (max(sizes) == 1 and not pad)


@given(
    pairs(1, 16),
    st.sampled_from(["GlobalAveragePool", "ReduceMean<axes=[-1,2]>", "ReduceMean<axes=[1,2]>"]),
)
def test_small_map_mean(sizes, mean):
    changed = rewritten_nodes("small-map-mean", f"y = {mean}(x)", random(2, 5, *sizes))
    assert bool(changed) == (1 < sizes[0] * sizes[1] <= 196 and "[1,2]" not in mean)


BETWEEN = {  # From `a` to `m`, and whether the channels can be filled up across that.
    "m = Relu(a)": True,
    "m = Clip(a, low, high)": True,
    "g = HardSigmoid<alpha=0.3>(a)  m = Mul(a, g)": True,
    "r = Relu(a)  s = Conv(r, square, b)  m = Add(a, s)": True,
    "p = GlobalAveragePool(a)  s = Conv(p, square)  g = Sigmoid(s)  m = Mul(g, a)": True,
    "p = ReduceMean<axes=[2,-1]>(a)  m = Sub(a, p)": True,
    "p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)  m = Resize(p, , twice)": True,
    "r = Relu(a)  m = BatchNormalization<epsilon=0.0>(r, b, b, b, positive)": True,
    "r = Relu(a)  m = Conv<group={0}, pads=[1,1,1,1]>(r, taps, b)": True,
    "r = PRelu(a, column)  s = Mul(r, column)  m = Div(s, high)": True,
    "p = ReduceMean<axes=[1]>(x)  m = Mul(a, p)": None,
    "p = ReduceMean<axes=[1]>(a)  m = Add(a, p)": False,
    "r = Clip(a, low, high)  m = Div(a, r)": False,
    "m = Softmax<axis=1>(a)": False,
}


@settings(max_examples=150)
@given(st.integers(1, 17), st.sampled_from(list(BETWEEN)), st.booleans())
def test_aligned_channels(channels, between, shared):
    body = f"""a = Conv<pads=[1,1,1,1]>(x, v, b)  {between.format(channels)}
        c = Conv<strides=[2,2]>(m, w)  d = Conv<strides=[2,2]>({"a" if shared else "c"}, u)
        e = ReduceMean(d)  y = Add(c, e)"""
    weights = dict(
        v=random(channels, 8, 3, 3) / 1e3, w=random(8, channels, 1, 1), b=random(channels)
    )
    weights |= dict(u=random(8, channels if shared else 8, 1, 1), low=0.5, high=6.0)
    weights |= dict(square=random(channels, channels, 1, 1), taps=random(channels, 1, 3, 3))
    weights |= dict(column=random(channels, 1, 1), twice=np.float32([1, 1, 2, 2]))
    weights["positive"] = 1 + random(channels) ** 2
    changed = rewritten_nodes("aligned-channels", body, random(2, 8, 4, 4), **weights)
    applies = channels > 1 if BETWEEN[between] is None else BETWEEN[between]
    assert bool(changed) == (channels % 8 > 0 and applies)


BRANCHES = {  # Beside a 3x3 convolution, and whether the two can be one.
    "Conv<{0}>(x, point, b)": True,
    "Conv<{0}, pads=[0,1,0,1]>(x, row)": True,
    "Conv<{0}, pads=[1,0,1,2]>(x, w)": False,
    "Conv<{0}, pads=[2,2,2,2], dilations=[2,2]>(x, w)": False,
    "Conv<{0}>(bent, point)": False,
    "BatchNormalization(x, b, b, b, positive)": True,
    "BatchNormalization(bent, b, b, b, positive)": False,
    "Identity(x)": None,
}


@settings(max_examples=150)
@given(
    st.sampled_from(list(BRANCHES)),
    st.sampled_from(["Add(a, o)", "Sub(a, o)", "Sub(o, a)"]),
    st.sampled_from([1, 2, 6]),
    st.sampled_from([1, 2]),
    st.sampled_from([(), (6, 1, 1), (1, 6, 1, 1), (5, 1)]),
)
def test_merged_branches(branch, joined, groups, stride, factor):
    how = f"group={groups}, strides={[stride if 'Conv' in branch else 1] * 2}"
    body = f"""a = Conv<{how}, pads=[1,1,1,1]>(x, w, b)  bent = Tanh(x)  o = {branch.format(how)}
        both = {joined}  y = Mul(factor, both)"""
    width, height = 6 // groups, 10 if "strides=[2" in how else 5
    weights = dict(w=random(6, width, 3, 3), point=random(6, width, 1, 1), b=random(6))
    weights |= dict(row=random(6, width, 1, 3), positive=1 + random(6) ** 2)
    weights["factor"] = np.asarray(random(*factor), np.float32)
    changed = rewritten_nodes("merged-branches", body, random(2, 6, height, 7), **weights)
    merges = groups > 1 if BRANCHES[branch] is None else BRANCHES[branch]
    assert len(changed) == merges * (1 if factor == (5, 1) else 2)


@given(pairs(1, 5), pairs(1, 3), pairs(0, 2), pairs(0, 2), pairs(5, 9), st.integers(1, 2))
def test_stem_columns(kernel, strides, before, after, sizes, channels):
    body = f"y = Conv<strides={strides}, pads={before + after}>(x, w, b)"
    weights = dict(w=random(128, channels, *kernel), b=random(128))
    changed = rewritten_nodes("stem-columns", body, random(2, channels, *sizes), **weights)
    assert bool(changed) == (channels == 1 and 1 < math.prod(kernel) <= 16)


@given(
    st.sampled_from(["Identity(u)", "Mul(u, slope)", "Div(u, slope)", "Mul(x, slope)"]),
    st.sampled_from(["Mul(u, s)", "Mul(s, u)"]),
    st.booleans(),
    st.sampled_from([("fp16", 2**-8), ("bf16", 2**-5)]),
)
def test_fused_silu_holds_where_exp_overflows(argument, joined, is_gate, precision):
    text = f"""(float[N,4] x) => (float[N,4] y) {{
        u = MatMul(x, w)  t = {argument}  s = Sigmoid(t)  a = {joined}
        y = {"Mul(a, x)" if is_gate else "Neg(a)"}
    }}"""
    model = tidy(models.graph(text, slope=1.702, w=np.eye(4, dtype=np.float32)))
    assert apply_rewrites(model, {"fused-silu": None})[1] == {}
    result, changed = apply_rewrites(in_precision(precision[0], model), {"fused-silu": None})
    assert bool(changed) == ("x" not in argument and not is_gate)
    x = np.float32([*np.linspace(-16, 16, 396), -200, -100, 100, 200]).reshape(-1, 4)
    before, after = (OnnxRunner(each, literal=True)(x)["y"] for each in (model, result))
    np.testing.assert_allclose(after, before, rtol=precision[1], atol=precision[1])


@settings(max_examples=12)
@given(pairs(4, 7), pairs(0, 3), pairs(0, 3), st.booleans())
def test_shifted_taps(kernel, before, after, bias):
    body = f"y = Conv<group=3, pads={before + after}>(x, w{', b' * bias})"
    weights = dict(w=random(3, 1, *kernel), b=random(3))
    changed = rewritten_nodes("shifted-taps", body, random(2, 3, 8, 9), **weights)
    assert bool(changed) == (min(kernel) >= 5)


HALVED = "h = Mul(half, u)  y = Mul(h, s)"


@pytest.mark.parametrize(
    ("spelling", "is_gelu"),
    [
        ("y = Gelu(u)", True),
        ("t = Div(u, root)  e = Erf(t)  s = Add(e, one)  h = Mul(half, s)  y = Mul(u, h)", True),
        ("t = Mul(u, inverse)  e = Erf(t)  s = Add(one, e)  h = Mul(u, s)  y = Mul(h, half)", True),
        ("t = Mul(u, half)  e = Erf(t)  s = Add(one, e)  h = Mul(u, s)  y = Mul(h, half)", False),
        ("t = Div(x, root)  e = Erf(t)  s = Add(e, one)  h = Mul(half, s)  y = Mul(u, h)", False),
        (f"n = Neg(u)  t = Mul(n, inverse)  e = Erf(t)  s = Sub(one, e)  {HALVED}", True),
        (f"n = Neg(u)  t = Mul(n, inverse)  e = Erf(t)  s = Add(one, e)  {HALVED}", False),
        (f"n = Neg(u)  t = Mul(n, inverse)  e = Erf(t)  s = Sub(e, one)  {HALVED}", False),
        (f"t = Mul(u, inverse)  e = Erf(t)  s = Sub(one, e)  {HALVED}", False),
    ],
)
def test_tanh_gelu_is_only_for_16_bits_and_within_its_stated_error(spelling, is_gelu):
    text = f"(float[N,4] x) => (float[N,4] y) {{ u = MatMul(x, w)  {spelling} }}"
    numbers = dict(root=2**0.5, inverse=0.5**0.5, one=1.0, half=0.5, w=np.eye(4, dtype=np.float32))
    model = tidy(models.graph(text, 20, **numbers))
    assert apply_rewrites(model, {"tanh-gelu": None})[1] == {}
    result, changed = apply_rewrites(in_precision("fp16", model), {"tanh-gelu": None})
    assert bool(changed) == is_gelu
    x = np.float16([*np.linspace(-8, 8, 396), -3e4, -300, 300, 3e4]).astype(np.float32)
    before, after = (OnnxRunner(m, literal=True)(x.reshape(-1, 4))["y"] for m in (model, result))
    np.testing.assert_allclose(after, before, rtol=2**-9, atol=2e-3)
    stored = [v.const_value for v in result.graph.initializers.values()]
    if is_gelu:  # Without the rounding of each step, only the fit's own error is left.
        cubic, _, slope, _ = np.unique([t.numpy().item() for t in stored if t.size == 1])
        x = np.linspace(-8, 8, 801)
        gap = x / 2 * (np.tanh(slope * (x + cubic * x**3)) - np.vectorize(math.erf)(x / 2**0.5))
        assert np.abs(gap).max() < 3e-4


def test_aligned_convolutions_keep_their_timed_forms_and_other_rules():
    text = "(float[N,96,{0},{0}] x) => (float[N,8,{0},{0}] y) {{ a = Conv(x, u)  r = Relu(a)  y = Conv{1}(r, w) }}"
    first, rules = random(60, 96, 1, 1), dict.fromkeys(["aligned-channels", "single-pixel"])
    pixel = tidy(models.graph(text.format(1, ""), u=first, w=random(8, 60, 1, 1)))
    assert apply_rewrites(pixel, rules)[1]["single-pixel"] == ["a_node", "y_node"]
    dilated = text.format(32, "<pads=[8,8,8,8], dilations=[8,8]>")
    model = tidy(models.graph(dilated, u=first, w=random(8, 60, 3, 3)))
    changed = apply_rewrites(model, rules, {"y_node": "shifted-sums"})[1]
    assert changed == {"aligned-channels": ["y_node"], "shifted-sums": ["y_node"]}


def test_small_groups_do_not_swell_a_large_layer():
    text = "(float[1,1024,64] x) => (float[1,1024,34] y) { y = Conv<group=512>(x, w) }"
    result, _ = apply_rewrites(
        tidy(models.graph(text, w=random(1024, 2, 31))), {"small-groups": None}
    )
    assert [v.const_value.shape for v in result.graph.initializers.values()] == [(1024, 16, 31)]


@pytest.mark.parametrize(
    ("maker", "channels"),
    [("Conv(c, w)", 8), ("Conv<group=5>(c, d)", 5), ("BatchNormalization(e, v, v, v, v)", 5)],
)
def test_aligned_channels_leave_what_is_computed_from_a_stored_map(maker, channels):
    body = f"a = Conv(x, w) e = Exp(c) b = {maker} s = Add(a, b) y = Conv(s, last)"
    weights = {"w": random(5, 8, 1, 1), "last": random(8, 5, 1, 1), "d": random(5, 1, 1, 1)}
    weights |= {"v": 1 + abs(random(5)), "c": random(1, channels, 64, 64)}
    assert not rewritten_nodes("aligned-channels", body, random(2, 8, 64, 64), **weights)


@pytest.mark.parametrize(("scale", "merges"), [(0.5, True), (1e-5, False), (6e4, False)])
def test_a_scale_joins_only_weights_that_keep_their_precision(scale, merges):
    text = "(float[1,8,6,6] x) => (float[1,8,6,6] y) { a = Conv(x, w) y = Mul(a, k) }"
    w = random(8, 8, 1, 1) * (0.02 if scale < 1 else 4)
    model = tidy(models.graph(text, w=w, k=np.full((8, 1, 1), scale, np.float32)))
    changed = apply_rewrites(in_precision("fp16", model), {"merged-branches": None})[1]
    assert bool(changed.get("merged-branches")) == merges
