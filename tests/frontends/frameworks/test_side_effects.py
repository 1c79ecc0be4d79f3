"""A model that changes its own state or its inputs, and attention that a mask leaves empty."""

import collections
import json
import types

import models
import numpy as np
import pytest

import trtsmith
from trtsmith import InputError, ToleranceError
from trtsmith.frontends.frameworks.opening import open_model

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks
X = models.random(2, 4)


def module(forward, **attributes):
    made = type("Net", (torch.nn.Module,), {"forward": forward})()
    made.register_buffer("held", torch.zeros(2, 4))
    vars(made).update(attributes)
    return made


def in_a_buffer(self, x):
    return self.held.add_(x) * 2


def through_data(self, x):
    y = x + self.held
    self.held.data.copy_(x)
    return y


def first_frame(self, x):
    self.background = x if self.background is None else self.background
    return x - self.background + 1


def in_an_object(self, x):
    y, self.track.last = x + self.track.last, x
    return y


def much_later(self, x):
    self.calls += 1
    return x * (2 if self.calls > 500 else 1)


def delayed(self, x):
    self.line.append(x)
    return x + self.line.popleft()


def slowly(self, x):
    return x + self.held.lerp_(x, 1e-6)


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        (in_a_buffer, "held"), (through_data, "held"), (first_frame, "background"), (slowly, "held"),
        (in_an_object, "track.last"), (much_later, "calls"), (delayed, "line"),
    ],
)  # fmt: skip
def test_state_is_refused_by_name(forward, name):
    line = collections.deque(torch.zeros(2, 4) for _ in range(4))
    net = module(forward, background=None, track=types.SimpleNamespace(last=0), calls=0, line=line)
    with pytest.raises(InputError, match=f"keeps state between calls, in '{name}"):
        trtsmith.export(net, "m.onnx", shapes={"x": "2,4"})
    assert not net.held.any() and net.calls == 0


def test_state_in_a_script_a_program_or_a_closure_is_refused():
    class Summing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2, 4))

        def forward(self, x):
            return self.total.add_(x) * 2

    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return x * (2 if self.calls > 500 else 1)

    def by_its_class(self, x):
        type(self).calls = getattr(type(self), "calls", 0) + 1
        return x + 1

    outside = torch.zeros(2, 4)
    for net, words in (
        (torch.jit.script(Summing()), "in 'total'"),
        (torch.export.export(Summing(), (torch.tensor(X),)), "in 'total'"),
        (torch.jit.script(Counting()), "in 'calls'"),
        (module(by_its_class), "in 'calls'"),
        (module(lambda _, x: outside.add_(x) * 2), "outside its own attributes"),
    ):
        with pytest.raises(InputError, match=words):
            trtsmith.export(net, "m.onnx", shapes={"x": "2,4"})


def test_a_table_a_log_and_randomness_are_no_state():
    def forward(self, x):
        self.table.setdefault(x.shape[1], torch.arange(4.0))
        self.seen, self.held[:, :2] = x, x[:, 2:]
        return x + self.table[4], torch.rand_like(x)

    adapter = open_model(module(forward, table={}, counts=collections.Counter(a=3)), None, {})
    np.testing.assert_array_equal(adapter.run({"x": X})["output_0"], X + np.float32([0, 1, 2, 3]))
    assert adapter.idle_state() == ["held", "seen"]
    assert adapter._module.counts == {"a": 3}


def writing(self, x, cache):
    cache[:, :2] = x[:, 2:]
    return cache.sum(1)


@pytest.mark.parametrize("form", ["module", "legacy", "program"])
def test_a_written_input_is_an_output_and_its_stand_in_writes_too(form):
    net, example = module(writing), (torch.tensor(X), torch.ones(2, 4))
    source = torch.export.export(net, example) if form == "program" else net
    options = dict(shapes={"x": "2,4", "cache": "2,4"}, opset=17 if form == "legacy" else None)
    result = trtsmith.build(source, "m.engine", precision="fp32", save_onnx="m.onnx", targets="sm86", **options)  # fmt: skip
    assert "writes into input 'cache'" in result.repairs[0].description
    runner = trtsmith.load("m.onnx")
    runner.manifest = json.loads(result.manifest_path.read_text())
    ours, theirs = torch.ones(2, 4), torch.ones(2, 4)
    torch.testing.assert_close(runner.as_module()(example[0], ours), net(example[0], theirs))
    assert torch.equal(ours, theirs) and [each.name for each in runner.outputs][1] == "cache_output"


def attending(self, x, attention_mask):
    causal = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
    seen, heads = attention_mask.bool()[:, None, None] & causal, x[:, None]
    mask = torch.zeros(seen.shape).masked_fill(~seen, -torch.inf) if self.adds else seen
    return torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, mask)


ATTENTION = dict(shapes={"x": "1:2:4,2:6:9,8", "attention_mask": "1:2:4,2:6:9"}, dtypes={"attention_mask": "int64"})  # fmt: skip
CALL = {"x": models.random(3, 6, 8), "attention_mask": np.int64([[1] * 6, [0, 0, 0, 1, 1, 1], [0] * 6])}  # fmt: skip


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("job", ["export", pytest.param("build", marks=pytest.mark.gpu)])
def test_a_query_with_no_key_gets_zeros(adds, job):
    net, name = module(attending, adds=adds), "m.onnx" if job == "export" else "m.engine"
    getattr(trtsmith, job)(net, name, precision="fp16", **ATTENTION)
    expected = net(*map(torch.tensor, CALL.values())).numpy()
    with trtsmith.load(name) as model:
        assert models.error(model(CALL)["output"], expected) < 1e-2


def test_such_masks_are_checked_though_the_data_has_none(monkeypatch):
    monkeypatch.setattr(
        "trtsmith.frontends.frameworks.torch.attention.zero_hidden_rows", lambda _: None
    )
    monkeypatch.setattr("trtsmith.frontends.frameworks.torch.export.legacy", lambda *_: 1 / 0)
    data = CALL | {"attention_mask": np.ones((3, 6), np.int64)}
    with pytest.raises(ToleranceError, match="differs from PyTorch"):
        trtsmith.export(module(attending, adds=False), "m.onnx", data=data, **ATTENTION)


def test_a_finite_bias_gets_no_guard():
    def biased(self, x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, self.held.T @ self.held)

    trtsmith.export(module(biased), "m.onnx", shapes={"x": "1,2,4,8"})
    assert "IsNaN" not in {node.op_type for node in models.onnx.load("m.onnx").graph.node}


def test_a_path_among_the_constants_is_not_shipped_and_still_has_to_match():
    net, x = module(lambda _, x, meta: x + len(meta["file"])), torch.tensor(X)
    example = {"x": x, "meta": {"file": "/data/secret.jpg"}}
    result = trtsmith.build(net, "m.engine", example_inputs=example, save_onnx="m.onnx", targets="sm86", opset=17)  # fmt: skip
    runner = trtsmith.load("m.onnx")
    runner.manifest = json.loads(text := result.manifest_path.read_text())
    assert "secret" not in text and runner.as_module()(**example).shape == (2, 4)
    with pytest.raises(InputError, match=r"built with meta\.file"):
        runner.as_module()(x, {"file": "/data/other.jpg"})
