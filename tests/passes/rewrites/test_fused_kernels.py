"""The kernels that RTX's plans list for the kinds of attention in today's transformers."""

import re

import numpy as np
import pytest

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
