"""The kernels that RTX's plans list for the layers of today's transformers."""

import json
import re
from pathlib import Path

import models
import numpy as np
import pytest
from models import random

import trtsmith

pytestmark = pytest.mark.frameworks

SIZES = dict(
    vocab_size=100,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=1,
    num_attention_heads=2,
    pad_token_id=0,
)
KINDS = {
    "rotary positions, grouped heads and RMSNorm": (
        "Qwen3",
        dict(num_key_value_heads=1, head_dim=64, use_cache=False),
    ),
    "a sliding window and one product for Q, K and V": (
        "ModernBert",
        dict(local_attention=16, layer_types=["sliding_attention"]),
    ),
    "relative positions that read the queries": (
        "DebertaV2",
        dict(relative_attention=True, position_buckets=16, pos_att_type=["p2c", "c2p"]),
    ),
}


def kernels(plan):
    program = re.search(rb"header \{\n  version = [^\0]*", plan.read_bytes())[0].decode()
    return re.findall(r"^  (?:function|runtime_\w+)=\{ name=(\S+)", program, re.MULTILINE)


@pytest.mark.parametrize("kind", KINDS)
def test_attention_is_one_kernel_and_no_keys_are_repeated(kind):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    name, settings = KINDS[kind]
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**SIZES, **settings)
    model = getattr(transformers, f"{name}Model")(config).eval()
    data = {
        "input_ids": np.random.default_rng(0).integers(1, 100, (4, 64)),
        "attention_mask": (np.arange(64) < np.c_[[64, 50, 20, 9]]).astype(np.int64),
    }
    result = trtsmith.build(model, "m.engine", data=data, batch=4, targets="sm89")
    listed = kernels(result.path)
    assert sum("_mha" in each for each in listed) == 1, listed
    assert not any("Softmax" in each or "SubExp" in each for each in listed), listed
    assert not any("Neg" in each and "Repl" in each for each in listed), listed


def test_a_causal_mask_takes_no_kernel_at_any_batch_size():
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))

    class Unmasked(transformers.LlamaModel):
        def forward(self, ids):
            return super().forward(ids).last_hidden_state

    torch.manual_seed(0)
    model = Unmasked(transformers.LlamaConfig(**SIZES, use_cache=False)).eval()
    data = np.random.default_rng(0).integers(1, 100, (4, 64))
    listed = kernels(
        trtsmith.build(model, "m.engine", data=data, batch="1:4:4", targets="sm89").path
    )
    assert any("_mha" in each for each in listed), listed
    assert not any(re.search("Cums|Iota|Scat|Eql", each) for each in listed), listed


def test_each_norm_of_an_encoder_is_one_kernel():
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    torch.manual_seed(0)
    config = transformers.BertConfig(**SIZES | dict(num_hidden_layers=2, hidden_size=384))
    data = {"input_ids": np.random.default_rng(0).integers(1, 100, (8, 128))}
    model = transformers.BertModel(config, add_pooling_layer=False).eval()
    listed = kernels(trtsmith.build(model, "m.engine", data=data, batch=8, targets="sm89").path)
    assert sum("_mha" in each for each in listed) == 2, listed
    assert not any(each.startswith("__myl_AddSqrt") for each in listed[:-1]), listed


def test_an_encoder_without_a_mask_gets_none_at_any_length():
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(**SIZES), add_pooling_layer=False).eval()
    options = dict(shapes={"input_ids": "1:2:4,4:32:64"}, exact_budget=0, targets="sm89")
    data = {"input_ids": np.random.default_rng(0).integers(1, 100, (4, 64))}
    listed = kernels(trtsmith.build(model, "m.engine", data=data, **options).path)
    assert any("_mha" in each for each in listed), listed
    assert not any("Iota" in each for each in listed), listed


@pytest.mark.parametrize("argument", ["Identity(u)", "Mul(u, slope)"])
def test_an_mlp_with_silu_or_quick_gelu_has_no_kernel_for_it(argument):
    text = f"""(float[4,64,128] x) => (float[4,64,128] y) {{
        p = MatMul(x, up)  u = Add(p, b)  t = {argument}  s = Sigmoid(t)  a = Mul(u, s)
        y = MatMul(a, down)
    }}"""
    weights = dict(up=random(128, 256, scale=0.1), b=random(256), down=random(256, 128, scale=0.1))
    source = models.save(text, slope=1.702, **weights)
    listed = kernels(trtsmith.build(source, "m.engine", targets="sm89").path)
    (fused,) = (each for each in listed if re.search("Exp|Sigm|Silu", each))
    assert fused.startswith("__myl_FcAdd"), listed


def test_an_mlp_with_gelu_is_a_norm_and_two_layers_with_no_copies():
    text = """(float[4,64,384] x) => (float[4,64,384] y) {
        n = LayerNormalization(x, gain, gain)  p = MatMul(n, up)  u = Add(p, b)  a = Gelu(u)
        y = MatMul(a, down)
    }"""
    weights = dict(up=random(384, 768, scale=0.05), down=random(768, 384, scale=0.05))
    source = models.save(text, opset=20, gain=random(384), b=random(768), **weights)
    plan = trtsmith.build(source, "m.engine", targets="sm89").path
    assert re.search(rb"corrltn=.* gelu=true", plan.read_bytes())
    assert not any(re.search("Tanh|Erf|Tran$", each) for each in kernels(plan)), kernels(plan)
    assert sum("Mean" in each or "Sqrt" in each for each in kernels(plan)) == 1, kernels(plan)


def test_squeeze_and_excitation_leaves_a_large_map_where_it_lies():
    text = """(float[4,32,56,56] x) => (float[4,32,56,56] y) {
        c = Conv(x, w)  s = Sigmoid(c)  a = Mul(c, s)  m = GlobalAveragePool(a)
        e = Conv(m, w)  g = Sigmoid(e)  scaled = Mul(a, g)  y = Conv(scaled, w)
    }"""
    source = models.save(text, w=random(32, 32, 1, 1, scale=0.2))
    listed = kernels(trtsmith.build(source, "m.engine", targets="sm89").path)
    assert any("Mean" in each for each in listed), listed
    assert not any(re.search("Silu.*Mean|Tran|MulMove$", each) for each in listed), listed


def vector_widths(plan, pattern):
    found = re.findall(rb"function=\{ name=(\S+) .*? vec_width=(\d+)", plan.read_bytes())
    return [int(width) for name, width in found if re.search(pattern, name.decode())]


def test_the_norms_of_a_map_with_its_channels_last_read_whole_vectors():
    text = """(float[4,64,28,28] x) => (float[4,28,28,64] y) {
        c = Conv(x, k)  t = Transpose<perm=[0,2,3,1]>(c)  n = LayerNormalization(t, b, b)
        p = MatMul(n, w)  s = Add(t, p)  m = LayerNormalization(s, b, b)  q = MatMul(m, v)
        a = Add(s, q)  o = LayerNormalization(a, b, b)  y = MatMul(o, w)
    }"""
    weights = {name: random(64, 64, seed=ord(name), scale=0.1) for name in "wv"}
    source = models.save(text, k=random(64, 64, 1, 1, scale=0.1), b=random(64), **weights)
    plan = trtsmith.build(source, "m.engine", targets="sm89").path
    assert set(vector_widths(plan, "Mean")) == {8}


def test_rotary_positions_of_neighbouring_values_read_whole_vectors():
    transformers = pytest.importorskip("transformers")
    sizes = SIZES | dict(hidden_size=512, num_attention_heads=8)  # Small ones are never vectors.
    config = transformers.CohereConfig(**sizes, use_cache=False, bos_token_id=1, eos_token_id=2)
    data = {"input_ids": np.random.default_rng(0).integers(1, 100, (4, 256))}
    model = transformers.CohereModel(config).eval()
    plan = trtsmith.build(model, "m.engine", data=data, batch=4, targets="sm89").path
    assert min(vector_widths(plan, "Neg")) > 1


def test_a_modulated_norm_is_one_kernel_that_reads_whole_vectors():
    text = """(float[4,64,384] x, float[4,384] c) => (float[4,64,384] y) {
        both = Gemm(c, w, b)  scale, shift = Split<axis=1>(both, halves)
        s = Unsqueeze(scale, second)  t = Unsqueeze(shift, second)  gain = Add(s, one)
        h = MatMul(x, first)  n = LayerNormalization(h, ones)  m = Mul(n, gain)  a = Add(m, t)
        y = MatMul(a, last)
    }"""
    weights = {name: random(384, 384, seed=len(name), scale=0.05) for name in ("first", "last")}
    weights |= dict(w=random(384, 768, scale=0.02), b=random(768), ones=np.ones(384, np.float32))
    source = models.save(text, halves=[384, 384], second=[1], one=1.0, **weights)
    plan = trtsmith.build(source, "m.engine", targets="sm89").path
    assert vector_widths(plan, "Mean|Sqrt") == [8]


@pytest.mark.parametrize(("heads", "width", "fused"), [(1, 64, 1), (2, 256, 0)])
def test_one_head_is_fused_and_wide_ones_are_not(heads, width, fused):
    kind = f"float[2,{heads},256,{width}]"
    text = f"""({kind} q, {kind} k, {kind} v) => ({kind} y) {{
        t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)  u = Mul(s, scale)  p = Softmax(u)
        y = MatMul(p, v)
    }}"""
    plan = trtsmith.build(models.save(text, scale=0.05), "m.engine", targets="sm89").path
    assert sum("_mha" in each for each in kernels(plan)) == fused


def test_a_depthwise_layer_between_products_has_no_copies_around_it():
    text = """(float[2,256,32] x) => (float[2,256,32] y) {
        p = MatMul(x, up)  u = Add(p, b)  t = Transpose<perm=[0,2,1]>(u)  m = Reshape(t, whole)
        c = Conv<group=128, pads=[1,1,1,1]>(m, w, b)  f = Reshape(c, flat)
        r = Transpose<perm=[0,2,1]>(f)  a = Gelu(r)  y = MatMul(a, down)
    }"""
    weights = dict(up=random(32, 128, scale=0.2), b=random(128), w=random(128, 1, 3, 3, scale=0.3))
    weights |= dict(down=random(128, 32, scale=0.1), whole=[2, 128, 16, 16], flat=[2, 128, 256])
    plan = trtsmith.build(models.save(text, opset=20, **weights), "m.engine", targets="sm89").path
    assert not any(re.search("Tran|Tanh|Erf|Resh$", each) for each in kernels(plan)[1:])


def test_the_halves_of_a_gate_between_convolutions_are_not_copied():
    text = """(float[4,64,32,32] x) => (float[4,64,32,32] y) {
        c = Conv(x, w)  p, q = Split<axis=1, num_outputs=2>(c)  s = Conv(p, v)  t = Conv(q, v)
        a = Mul(s, t)  y = Conv(a, w)
    }"""
    weights = dict(w=random(64, 64, 1, 1, scale=0.1), v=random(64, 32, 1, 1, scale=0.1))
    source = models.save(text, opset=20, **weights)
    listed = kernels(trtsmith.build(source, "m.engine", targets="sm89").path)
    assert listed and not any("Slic" in each for each in listed), listed


@pytest.mark.parametrize("executed", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_padding_mask_takes_one_kernel(executed):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(**SIZES), add_pooling_layer=False).eval()
    data = {
        "input_ids": np.random.default_rng(0).integers(1, 100, (4, 64)),
        "attention_mask": (np.arange(64) < np.c_[[64, 50, 20, 9]]).astype(np.int64),
    }
    shapes, targets = {"input_ids": "1:2:4,8:32:64"}, {} if executed else {"targets": "sm89"}
    result = trtsmith.build(model, "m.engine", data=data, shapes=shapes, layer_seconds=0, **targets)
    assert result.verification.engine_executed or not executed
    assert "key-mask" in json.loads(Path("m.engine.json").read_text())["rewrites"]
    assert not any("Cums" in each for each in kernels(result.path))


@pytest.mark.parametrize("executed", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_attention_is_fused_in_a_file_of_pytorchs_default_exporter(executed):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    torch.manual_seed(0)
    model = transformers.LlamaModel(transformers.LlamaConfig(**SIZES, use_cache=False)).eval()
    data = {  # The padding is on the left, so some queries see no key.
        "input_ids": np.random.default_rng(0).integers(1, 100, (4, 32)),
        "attention_mask": (np.arange(32) >= np.c_[[0, 5, 20, 31]]).astype(np.int64),
    }
    torch.onnx.export(model, tuple(map(torch.from_numpy, data.values())), "m.onnx")
    targets = {} if executed else {"targets": "sm89"}
    result = trtsmith.build("m.onnx", "m.engine", data=data, layer_seconds=0, **targets)
    assert result.verification.engine_executed or not executed
    assert "idle-guard" in result.rewrites
    assert sum("_mha" in each for each in kernels(result.path)) == 1


@pytest.mark.parametrize("executed", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_traced_file_with_a_free_batch_gets_the_rules_for_fixed_sizes(executed):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    torch.manual_seed(0)
    config = transformers.SegformerConfig(depths=[1] * 4)
    model, pictures = transformers.SegformerModel(config).eval(), torch.randn(4, 3, 64, 64)
    free = dict(input_names=["x"], dynamic_axes={"x": {0: "N"}})
    torch.onnx.export(model, (pictures,), "m.onnx", dynamo=False, opset_version=17, **free)
    options = dict(data=pictures.numpy(), batch="1:2:4", layer_seconds=0)
    result = trtsmith.build(
        "m.onnx", "m.engine", **options, **{} if executed else {"targets": "sm89"}
    )
    assert result.verification.engine_executed or not executed
    rules = json.loads(Path("m.engine.json").read_text())["rewrites"]
    assert len(rules["token-maps"]) > 10 and len(rules["map-product"]) == 4
