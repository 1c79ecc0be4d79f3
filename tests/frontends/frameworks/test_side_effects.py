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


def from_none(self, x):
    y, self.hidden = self.lstm(x[:, None], self.hidden)
    return y


def only_when_loud(self, x):
    self.held.copy_(torch.where(x > 50, x, self.held))
    return x + self.held


def growing(self, x):
    self.held = torch.cat([self.held, x])
    return self.held.sum(0)


def under_two_names(self, x):
    self.held.add_(x)
    return x + self.row


def stateful(forward):
    line = collections.deque(torch.ones(2, 4) * i for i in range(4))
    net = module(forward, background=None, track=types.SimpleNamespace(last=0), calls=0, line=line)
    net.hidden, net.lstm = None, torch.nn.LSTM(4, 3, batch_first=True)
    net.row = net.held[0] if forward is under_two_names else None
    return net


def follows(model, net, calls=5):
    """Run both on, and return the largest error."""
    chunks = [models.random(calls, 2, 4)[step] * 40 for step in range(calls)]
    with torch.no_grad():
        return max(models.error(model(x)["output"], net(torch.tensor(x)).numpy()) for x in chunks)


@pytest.mark.parametrize(
    ("forward", "names"),
    [
        (in_a_buffer, ["held"]), (through_data, ["held"]), (slowly, ["held"]), (only_when_loud, ["held"]),
        (in_an_object, ["track.last"]), (delayed, [f"line.{i}" for i in range(4)]), (from_none, ["hidden.0", "hidden.1"]),
    ],
)  # fmt: skip
def test_state_becomes_inputs_and_outputs(forward, names):
    net = stateful(forward)
    trtsmith.export(net, "m.onnx", shapes={"x": "2,4"}, precision="fp32")
    model = trtsmith.load("m.onnx")
    assert [each.name for each in model.inputs] == ["x", *(f"state.{name}" for name in names)]
    assert [each.name for each in model.outputs][1:] == [f"state.{name}_output" for name in names]
    assert follows(model.sequence(), net) < 1e-5


@pytest.mark.parametrize(
    ("forward", "name"),
    [(first_frame, "background"), (much_later, "calls"), (growing, "held"), (under_two_names, "held")],
)  # fmt: skip
def test_other_state_is_refused_by_name(forward, name):
    net = stateful(forward)
    with pytest.raises(InputError, match=f"keeps state between calls, in '{name}"):
        trtsmith.export(net, "m.onnx", shapes={"x": "2,4"})
    assert not net.held.any() and net.calls == 0


def test_state_in_a_program_is_carried_and_in_a_script_or_a_closure_refused():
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

    trtsmith.export(torch.export.export(Summing(), (torch.tensor(X),)), "m.onnx", precision="fp32")
    assert follows(trtsmith.load("m.onnx").sequence(), Summing()) < 1e-6
    outside = torch.zeros(2, 4)
    for net, words in (
        (torch.jit.script(Summing()), "in 'total'"),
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
    assert "secret" not in text + str(runner._metadata) and runner.as_module()(**example).shape == (
        2,
        4,
    )
    with pytest.raises(InputError, match=r"built with meta\.file"):
        runner.as_module()(x, {"file": "/data/other.jpg"})


def test_an_exported_file_knows_its_modules_arguments():
    net, x = module(lambda _, a, b=None, c=None: {"sum": a + 10 * c}), torch.tensor(X)
    trtsmith.export(net, "m.onnx", example_inputs={"a": x, "c": x}, precision="fp32", opset=17)
    trtsmith.export("m.onnx", "again.onnx", precision="fp32")
    stand_in = trtsmith.load("again.onnx").as_module()
    torch.testing.assert_close(stand_in(x, c=x + 1), net(x, c=x + 1))
    with pytest.raises(InputError, match="without the argument 'b'"):
        stand_in(x, x)
