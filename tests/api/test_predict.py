"""`predict` answers what is in memory as `run` answers the same in files."""

import json
import wave
from pathlib import Path

import numpy as np
import pictured
import pytest
import texts
from PIL import Image

import trtsmith
from trtsmith import InputError


def without(answers, *keys):
    return [{key: each[key] for key in each if key not in keys} for each in answers]


def test_texts():
    Path("d.jsonl").write_text('"a b"\n["b", "a b"]\n{"id": 7, "text": "é"}\n"b b"')
    expected = trtsmith.run(texts.counter(), "d.jsonl", "o.json").answers
    with trtsmith.load("t.onnx") as model:
        found = model.predict(iter(["a b", ("b", "a b"), {"id": 7, "text": "é"}, b"b b"]))
        assert model.predict([Path("d.jsonl")]) == expected and model.predict([]) == []
    assert [each["sample"] for each in json.loads(json.dumps(found))] == [0, 1, 2, 3]
    assert without(found, "sample") == without(expected, "file", "line")


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_pictures(on_gpu):
    job, name = (trtsmith.build, "m.engine") if on_gpu else (trtsmith.export, "m.onnx")
    job(pictured.detector(), name, decode="boxes", batch=1)
    pixels = pictured.photo(90, 130)
    Image.fromarray(pixels).save("a.png")
    sideways, exif = Image.fromarray(np.rot90(pixels)), Image.Exif()
    exif[0x0112] = 6
    sideways.save("b.png", exif=exif)
    (expected,) = without(trtsmith.run(name, "a.png", "o.json").answers, "file")
    with trtsmith.load(name) as model, Image.open("b.png") as opened:
        found = model.predict([pixels, opened, Path("b.png"), Path("a.png").read_bytes()])
    assert expected["count"] and without(found, "sample", "file") == [expected] * 4
    assert [each.get("sample", each.get("file")) for each in found] == [0, 1, "b.png", 3]


def test_sounds():
    source, levels = texts.listener(), (np.sin(np.arange(22050)) * 9000).astype("<i2")
    with wave.open("a.wav", "wb") as file:
        file.setparams((2, 2, 44100, 0, "NONE", ""))
        file.writeframes(levels.repeat(2).tobytes())
    (expected,) = without(trtsmith.run(source, "a.wav", "o.json").answers, "file")
    stereo = np.stack([levels, levels]) / 32768
    items = [(levels, 44100), (stereo, 44100), (stereo.T, 44100.0), Path("a.wav").read_bytes()]
    with trtsmith.load(source) as model:
        assert without(model.predict(items), "sample") == [expected] * 4
        assert model.predict([(levels, 16000)])[0]["count"] == len(levels)
        for bad, words in [
            ((levels, 0), "no whole rate"),
            ((stereo * np.nan, 8000), "NaN"),
            (levels, r"\(samples, rate\)"),
        ]:
            with pytest.raises(InputError, match=words):
                model.predict([bad])


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ("a.png", r"predict\(\[item\]\)"),
        (pictured.photo(16, 16), r"predict\(\[item\]\)"),
        (["a.png"], "Item 0 is of type str.*as a Path"),
        ([np.zeros((16, 16, 3))], "'item 0' has float64.*UINT8"),
        ([np.zeros((3, 16, 16), np.uint8)], "height, width and channel"),
        ([np.zeros((0, 16, 3), np.uint8)], "no pixels"),
        ([pictured.photo(16, 16), b"oops"], "'item 1' is not an image"),
        ([Path("absent.png")], "absent.png"),
    ],
)
def test_what_is_no_item_is_named(items, words):
    with trtsmith.load(pictured.classifier()) as model, pytest.raises(InputError, match=words):
        model.predict(items)


def test_an_ultralytics_file_gets_its_makers_preparation_with_no_decoding():
    source, wide = pictured.detector(), pictured.photo(32, 128)
    plain = trtsmith.export(source, "m.onnx", batch=1, precision="fp32")
    assert "--fit letterbox" in " ".join(plain.notes)
    with trtsmith.load(source) as raw, trtsmith.load("m.onnx") as exported:
        boxed, stretched = (
            raw.predict([wide], fit=fit)[0]["output0"] for fit in ("letterbox", "resize")
        )
        assert boxed != stretched and raw.predict([wide])[0]["output0"] == boxed
        np.testing.assert_allclose(exported.predict([wide])[0]["output0"], boxed, 1e-4)
