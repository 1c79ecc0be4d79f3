"""Each image processor of transformers is equalled, used itself, or refused."""

import collections

import numpy as np
import pictured
import pytest
from PIL import Image

from trtsmith.core.tensors import TensorSpec
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import ModelOptions, Preprocessing
from trtsmith.formats.processor_file import as_json, parse_processor
from trtsmith.frontends.frameworks.libraries.pretrained import Consulted, Facts, offline
from trtsmith.frontends.hub.pictures import settled
from trtsmith.frontends.hub.trial_items import trial_items
from trtsmith.tasks.data.dataset import Dataset
from trtsmith.tasks.data.items import parts_of
from trtsmith.tasks.data.reading import Reading

transformers = pytest.importorskip("transformers")
library = pytest.importorskip("trtsmith.frontends.frameworks.libraries.image_processors")
pytestmark = [pytest.mark.frameworks, pytest.mark.ultralytics]  # With torchvision, all can be made.
UNSEEN = [Image.fromarray(pictured.photo(*size)) for size in ((255, 497), (641, 480), (95, 96))]


def outcome_of(processor):
    facts = library.with_image_processor(Facts(""), processor)
    if facts.preparation:
        items = trial_items(facts, ModelOptions())
        facts = settled(facts, Consulted(items, library.prepared(processor, items)))
    stored = parse_processor(as_json(facts.processor), "It")
    profile = {name: each.axes for name, each in facts.inputs.items()}
    specs = [TensorSpec("pixel_values", "float32", (None, 3, None, None))]
    for picture in UNSEEN:
        data = Dataset(
            parts_of([picture], None), Preprocessing(**facts.preparation), reading=Reading(stored)
        )
        try:
            (batch,) = data.batches(specs, [profile] if profile else [])
        except InputError:
            assert stored.picture_fault
            return "refused"
        ours, theirs = batch["pixel_values"], np.asarray(processor(picture)["pixel_values"])
        assert ours.shape == theirs.shape
        assert np.abs(ours - theirs).max() <= np.ptp(theirs) * (
            1e-6 if stored.image_processor else 4 / 200
        )
    return "delegated" if stored.image_processor else "equal"


def test_every_processor_that_has_defaults():
    outcomes = collections.defaultdict(list)
    for name in (
        each for each in dir(transformers) if each.removesuffix("Pil").endswith("ImageProcessor")
    ):
        try:
            with offline():
                processor = getattr(transformers, name)()
        except Exception:
            continue
        try:
            outcomes[outcome_of(processor)].append(name)
        except AssertionError as error:
            outcomes["wrong"].append((name, str(error)[:200]))
    print({outcome: len(names) for outcome, names in outcomes.items()})
    assert not outcomes["wrong"]
    for kinds, outcome in [
        ("ViT CLIP ConvNext Detr Bit Siglip", "equal"),
        ("DeiT Levit EfficientNet Owlv2 Sam Donut", "delegated"),
    ]:
        assert {
            f"{kind}ImageProcessor{backend}" for kind in kinds.split() for backend in ("", "Pil")
        } <= set(outcomes[outcome])
