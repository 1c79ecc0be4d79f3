"""A PyTorch model's optional inputs: masks, those that are left out, and the hints for shapes."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import trtsmith
from trtsmith import InputError
from trtsmith.formats.options.commands import BuildSpec
from trtsmith.frontends.sources.opening import open_source

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.frameworks

RANGE = {"input_ids": "1:2:4,2:5:9"}
IDS = np.arange(10).reshape(2, 5)


class Pooled(nn.Embedding):
    def forward(self, input_ids, other_mask=None, attention_mask=None, gain: float | None = None):
        x = super().forward(input_ids)
        if attention_mask is None:
            return x.mean(1)
        return (x * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


def opened(model, **options):
    spec = BuildSpec(**options)
    with open_source(model, spec) as source:
        return {each.name: each.dtype for each in source.inputs}, " ".join(source.notes)


def test_a_mask_is_included_and_a_call_may_still_leave_it_out():
    model = Pooled(30, 4)
    result = trtsmith.export(model, "m.onnx", shapes=RANGE)
    assert [(s.name, s.dtype) for s in result.inputs] == [
        ("input_ids", "int64"),
        ("attention_mask", "int64"),
    ]
    assert any("left out: 'other_mask'." in note for note in result.notes)
    graph, mask = trtsmith.load("m.onnx"), np.array([[1, 1, 1, 0, 0], [1] * 5])
    masked = model(torch.tensor(IDS), attention_mask=torch.tensor(mask)).detach()
    np.testing.assert_allclose(
        graph({"input_ids": IDS, "attention_mask": mask})["output"], masked, atol=1e-6
    )
    np.save("ids.npy", IDS)
    for outputs in (
        graph(IDS),
        graph({"input_ids": IDS}),
        next(graph.map([IDS])),
        trtsmith.run("m.onnx", "ids.npy").arrays,
        {"output": graph.as_module()(torch.tensor(IDS))},
    ):
        np.testing.assert_allclose(outputs["output"], model(torch.tensor(IDS)).detach(), atol=1e-6)
    assert trtsmith.verify(model, "m.onnx", data="ids.npy", shapes=RANGE).passed
    with pytest.raises(InputError, match="missing 'input_ids'"):
        graph({"attention_mask": mask})


def test_a_whole_call_keeps_its_inputs_and_its_recorded_command_does_too():
    result = trtsmith.build(Pooled(30, 4), "m.engine", data={"input_ids": IDS}, precision="fp32")
    assert [spec.name for spec in result.inputs] == ["input_ids"]
    assert any("any padding in the input counts as content" in note for note in result.notes)
    assert "--leave-out attention_mask" in " ".join(
        json.loads(Path("m.engine.json").read_text())["command"]
    )
    for options in (
        {"example_inputs": torch.tensor(IDS)},
        {"shapes": RANGE, "leave_out": "attention_mask"},
    ):
        inputs, notes = opened(Pooled(30, 4), **options)
        assert list(inputs) == ["input_ids"] and "'other_mask', 'attention_mask'." in notes
    with pytest.raises(InputError, match="optional inputs are 'other_mask', 'attention_mask'"):
        opened(Pooled(30, 4), shapes=RANGE, leave_out="atention_mask")


@pytest.mark.parametrize(
    ("apply", "dtype"),
    [
        (lambda scores, mask: scores.masked_fill(~mask, -1e4), "bool"),
        (lambda scores, mask: scores.masked_fill(mask == 0, -1e4), "int64"),
        (lambda scores, mask: scores.masked_fill(mask.bool(), -1e4), None),  # True hides.
        (lambda scores, mask: scores + mask, None),
    ],
)
def test_only_a_mask_whose_zeros_hide_tokens_is_included(apply, dtype):
    class Attends(nn.Module):
        def forward(self, x, mask=None):
            scores = x @ x.mT
            return (scores if mask is None else apply(scores, mask[:, None])).softmax(-1) @ x

    inputs, notes = opened(Attends(), shapes={"x": "1:2:4,2:5:9,3"})
    assert inputs.get("mask") == dtype
    assert ("left out: 'mask'" in notes) == (dtype is None)


def test_a_scripted_modules_optional_tensor_is_named():
    class Shifted(nn.Module):
        def forward(self, x, shift: torch.Tensor | None = None, scale: float = 2.0):
            return x * scale if shift is None else x + shift

    assert "left out: 'shift'." in opened(torch.jit.script(Shifted()), shapes={"x": "2,3"})[1]


class Sequence(nn.GRU):
    def forward(self, features, timestep, attention_mask):
        return super().forward(features)[0] * attention_mask[..., None] + timestep[:, None, None]


@pytest.mark.parametrize(
    ("model", "hints"),
    [
        (Pooled(30, 4), ["input_ids=1:8:32,1:32:128"]),
        (nn.Sequential(nn.Conv3d(4, 2, 1)), ["input=1:8:32,4,64,64,64"]),
        (nn.Linear(7, 2), ["input=1:8:32,7"]),
        (
            Sequence(5, 2, batch_first=True),
            ["features=1:8:32,1:32:128,5", "timestep=1:8:32", "attention_mask=1:8:32,1:32:128"],
        ),
    ],
)
def test_the_hinted_shapes_fit_the_model(model, hints):
    with pytest.raises(InputError) as caught:
        opened(model)
    words = shlex.split(re.search("Add (.*) with your", str(caught.value))[1])
    assert words[1::2] == hints
    with open_source(model, BuildSpec(shapes=dict(hint.split("=") for hint in hints))) as source:
        sizes = {s.name: [n if isinstance(n, int) else 1 for n in s.shape] for s in source.inputs}
        assert source.runner()({name: np.ones(shape) for name, shape in sizes.items()})
