"""Whatever a file or an option holds, it is read or refused: nothing else is ever raised."""

import contextlib
import io
import json
import struct
import zipfile
from pathlib import Path

import models
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trtsmith
from trtsmith import InputError
from trtsmith.core.tensors import TensorSpec
from trtsmith.core.units import parse_bytes
from trtsmith.core.values import parse_values
from trtsmith.formats.manifest import Manifest
from trtsmith.formats.planfile import PlanFile
from trtsmith.passes.precision.calibration import load_calibration

FIXTURES = Path(__file__).parents[1] / "fixtures"
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3)
    ),
    max_leaves=5,
)
PLAN = struct.pack("<4s12xQ4B", b"vtrt", 40, 1, 6, 1, 120) + bytes(12)


def mutated(document, data, depth=0):
    """The document with one part, at any depth, replaced."""
    if not isinstance(document, dict) or not document or (depth and data.draw(st.booleans())):
        return data.draw(JSON)
    key = data.draw(st.sampled_from(sorted(document)))
    return document | {key: mutated(document[key], data, depth + 1)}


def damaged(content, data):
    at = data.draw(st.integers(0, len(content) - 1))
    return (
        content[:at]
        + data.draw(st.binary(max_size=3))
        + content[at + 1 :] * data.draw(st.integers(0, 1))
    )


@given(st.text("0123456789:,.-eKMGinfa ", max_size=24))
@settings(max_examples=300)
def test_values_and_sizes(text):
    with contextlib.suppress(InputError):
        assert parse_bytes(text) >= 0
    with contextlib.suppress(InputError):
        frozen, ranges = parse_values({"s": text}, [TensorSpec("s", "int64", (None,))])
        assert len(frozen) + len(ranges) == 1
        assert all(a.min <= a.opt <= a.max for a in ranges.get("s", ()))


@given(st.data())
@settings(max_examples=300)
def test_manifests(data):
    stored = json.loads((FIXTURES / "manifest-1.engine.json").read_text())
    later = dict.fromkeys(("command", "cut_at", "plugins"), []) | {"values": {}, "structure": None}  # noqa: RUF024
    Path("m.engine.json").write_text(json.dumps(mutated(stored | later, data)))
    with contextlib.suppress(InputError):
        manifest = Manifest.read(Path("m.engine"), stored["plan"]["sha256"])
        plan = PlanFile(Path("m.engine"), b"", "", "rtx", "1", manifest, None)
        assert plan.built_with.startswith("TensorRT-RTX") and "m.engine" in plan.rebuild_command


@given(st.data(), st.dictionaries(st.text(min_size=1), st.integers(), min_size=1))
@settings(max_examples=200)
def test_engine_headers(data, metadata):
    text = json.dumps(metadata).encode()
    Path("m.engine").write_bytes(whole := struct.pack("<i", len(text)) + text + PLAN)
    plan = PlanFile.read(Path("m.engine"))
    assert (plan.metadata, plan.content, plan.built_with) == (
        metadata,
        PLAN,
        "TensorRT-RTX 1.6.1.120",
    )
    Path("m.engine").write_bytes(damaged(whole, data))
    with contextlib.suppress(InputError):
        assert PlanFile.read(Path("m.engine")).content.startswith(b"vtrt")


@given(st.data(), st.booleans())
@settings(max_examples=200)
def test_calibration_files(data, in_the_json):
    content = (FIXTURES / "calibration-1.npz").read_bytes()
    if in_the_json:
        with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile("c.npz", "w") as new:
            for name in old.namelist():
                member = old.read(name)
                new.writestr(
                    name,
                    json.dumps(mutated(json.loads(member), data)) if "json" in name else member,
                )
    else:
        Path("c.npz").write_bytes(damaged(content, data))
    with contextlib.suppress(InputError):
        assert load_calibration(Path("c.npz")).samples


@pytest.mark.gpu
def test_an_ultralytics_engine_loads_and_one_of_another_flavour_says_how_to_rebuild():
    trtsmith.build(models.mlp(), "m.engine", batch=2)
    plan, text = bytearray(Path("m.engine").read_bytes()), b'{"task": "detect"}'
    Path("yolo.engine").write_bytes(struct.pack("<i", len(text)) + text + plan)
    with trtsmith.load("yolo.engine") as engine:
        assert engine.metadata == {"task": "detect"}
        assert engine(models.random(2, 16))["y"].shape == (2, 16)
    plan[0] ^= ord("v") ^ ord("f")  # The other flavour's magic number.
    Path("old.engine").write_bytes(plan)
    with pytest.raises(trtsmith.UnavailableError, match=r"(?s)built with TensorRT.*trtsmith build"):
        trtsmith.load("old.engine")
