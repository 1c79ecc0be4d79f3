"""Which models get a key-value cache, and caches that are plain tuples."""

import numpy as np
import pytest

import trtsmith
from trtsmith import InputError, ToleranceError
from trtsmith.formats.options.commands import BuildSpec
from trtsmith.frontends.sources.opening import open_source

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.frameworks

IDS = torch.ones(2, 3, dtype=torch.long)
RANGE = {"input_ids": "1:2:2,1:3:8"}


def gpt2(kind="GPT2LMHeadModel", **more):
    config = transformers.GPT2Config(
        vocab_size=9, n_positions=20, n_embd=8, n_layer=1, n_head=2, pad_token_id=0, **more
    )
    return getattr(transformers, kind)(config).eval()


def opened(model, **options):
    """Return the most past tokens, if it has a cache, with its outputs and its notes."""
    with open_source(model, BuildSpec(**options)) as source:
        outputs = source.runner()(
            {"input_ids": IDS} | {s.name: IDS for s in source.inputs if s.name == "attention_mask"}
        )
        rooms = [s.default.room for s in source.inputs if s.name == "past_key_values.0.key"]
        return rooms, list(outputs)[:2], " ".join(source.notes)


def test_a_decoder_gets_a_cache_unless_it_is_told_not_to():
    assert opened(gpt2(), shapes=RANGE)[:2] == ([12], ["logits", "present.0.key"])
    assert opened(gpt2(use_cache=False), shapes=RANGE, past_tokens=5)[0] == [5]
    for model, options in [
        (gpt2(), {"past_tokens": 0}),
        (gpt2(use_cache=False), {}),
        (gpt2(), {"example_inputs": {"input_ids": IDS, "use_cache": False}}),
        (gpt2("GPT2ForSequenceClassification"), {}),
    ]:
        assert opened(model, shapes=RANGE, **options)[:2] == ([], ["logits"])
    rooms, _, notes = opened(gpt2(), shapes={"input_ids": "1:2:2,1:3:20"})
    assert not rooms and "takes up all 20 positions" in notes


def test_a_cache_in_the_example_asks_for_one():
    model, cache = gpt2(use_cache=False), transformers.DynamicCache()
    model(IDS, past_key_values=cache, use_cache=True)
    example = {
        "input_ids": IDS,
        "attention_mask": torch.ones(2, 6, dtype=torch.long),
        "past_key_values": cache,
    }
    assert opened(model, example_inputs=example, shapes=RANGE)[0] == [12]


def test_a_model_that_remembers_more_than_its_cache_is_refused():
    class Forgetful(torch.nn.Module):
        def forward(self, input_ids, cache=None):
            x = input_ids.float()[:, None, :, None]
            if cache is not None:
                cache.update(x, x, 0)
            return {"logits": (input_ids + 1.0).cumsum(1)}

    with pytest.raises(InputError, match="not all that it remembers"):
        opened(Forgetful(), shapes=RANGE, past_tokens=4)
    with pytest.raises(InputError, match="takes no Cache"):
        opened(torch.nn.Identity(), shapes={"input": "2,3"}, past_tokens=4)


class WithTuples(torch.nn.Module):
    def __init__(self, first_step=1):
        super().__init__()
        self.first_step = first_step

    def forward(self, x, past):
        ((keys, values),) = past
        gain = self.first_step if keys.shape[1] == 0 and x.shape[1] > 1 else 1
        keys, values = torch.cat([keys, x], 1), torch.cat([values, x.tanh()], 1)
        return {"y": gain * (x @ keys.mT).softmax(-1) @ values, "present": ((keys, values),)}


def test_plain_tuples_become_named_tensors_and_the_empty_cache_is_verified():
    example = torch.ones(1, 2, 4), ((torch.ones(1, 3, 4), torch.ones(1, 3, 4)),)
    options = {"example_inputs": example, "shapes": {"x": "1,1:2:4,4", "past.0.0": "1,0:3:8,4"}}
    result = trtsmith.export(WithTuples(), "m.onnx", **options)
    assert [s.name for s in result.inputs + result.outputs] == [
        "x",
        "past.0.0",
        "past.0.1",
        "y",
        "present.0.0",
        "present.0.1",
    ]
    x, empty = np.ones((1, 2, 4), np.float32), np.ones((1, 0, 4), np.float32)
    assert (
        trtsmith.load("m.onnx")({"x": x, "past.0.0": empty, "past.0.1": empty})["present.0.0"] == x
    ).all()
    with pytest.raises(ToleranceError, match=r"\(1, 0, 4\)"):
        trtsmith.export(WithTuples(first_step=2), "m.onnx", **options)
