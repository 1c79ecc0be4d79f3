"""The GPU prepares a picture to the very values that the CPU gives it."""

import hashlib
import io
from pathlib import Path

import numpy as np
import pytest
import stand_in_kernels
from hypothesis import example, given
from hypothesis import strategies as st
from pictured import WAYS, made, photo
from PIL import ExifTags, Image

import trtsmith
from trtsmith import InputError
from trtsmith.core.arrays import conform
from trtsmith.core.shapes import parse_axes
from trtsmith.core.tensors import TensorSpec
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.formats.records import PictureInput, Steps
from trtsmith.tasks.data.layout import Layout
from trtsmith.tasks.data.preparing import Preparer
from trtsmith.tasks.data.reading import Reading
from trtsmith.tasks.gpu.fitting import Pictures

SIDES = st.integers(1, 150)


def assert_alike(engine, pixels, dtype, axes, how, steps=None):
    profiles = [{"x": parse_axes(axes)}]
    spec = TensorSpec("x", dtype, (None,) * 4)
    layout = Layout.of([spec], profiles, [4])
    (found, place), (expected, own) = (
        Preparer(layout, how, steps, profiles, print, Reading(card=card)).image(pixels)
        for card in (engine._card, None)
    )
    expected = conform(spec, layout.arranged(np.stack([expected] * 2)))
    np.testing.assert_array_equal(made(engine, Pictures([found] * 2)), expected, strict=True)
    assert place == own


def test_the_ptx_is_that_of_the_source():
    source = stand_in_kernels.SOURCE
    digest = hashlib.sha256(source.read_text().encode()).hexdigest()
    assert digest in source.with_suffix(".ptx").read_text(), "Run scripts/compile-kernels."


@pytest.mark.parametrize(("sides", "options"), WAYS)
@given(SIDES, SIDES)
@example(1000, 3000)
def test_each_fit_gives_the_same_input(engine, sides, options, height, width):
    pixels, how = photo(height, width), Preprocessing(**options)
    assert_alike(engine, pixels, "float32", f"2,3,{sides}", how)
    steps = Steps(({"x": parse_axes(f"1,3,{sides}")},), how, PictureInput("x", False), frames=True)
    assert_alike(engine, pixels, "uint8", "2,8:50:100,8:50:100,3", steps.for_files, steps)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
@pytest.mark.parametrize("axes", ["2,1,24,32", "2,24,32,3", "2,4,24,32"])
def test_so_does_each_type_and_layout(engine, dtype, axes):
    pixels = np.random.default_rng(0).integers(
        0, 256, (50, 41, min(map(int, axes[2:].split(",")))), np.uint8
    )
    assert_alike(
        engine, pixels, dtype, axes, Preprocessing(fit="letterbox", bgr=True, resample="bicubic")
    )


def jpeg(pixels, orientation=None, mode="RGB", **settings):
    exif, content = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).convert(mode).save(
        content, "JPEG", **settings, **({"exif": exif} if orientation else {})
    )
    return content.getvalue()


def of_all_kinds():
    Path("in").mkdir()
    contents = [jpeg(photo(70, 45, n), n) for n in range(9)]
    contents += [jpeg(photo(61, 95), subsampling=n, progressive=n == 1) for n in range(3)]
    contents += [jpeg(photo(30, 40), mode=mode) for mode in ("L", "CMYK")]
    contents += [jpeg(photo(30, 40), keep_rgb=True), jpeg(photo(30, 40)) + b"a film"]
    for index, content in enumerate(contents):
        Path(f"in/{index:02}.jpg").write_bytes(content)
    Image.fromarray(photo(33, 20)).save("in/20.png")
    Image.fromarray(photo(33, 20)).save("in/21.jpg", "PNG")
    Image.fromarray(photo(33, 20)[..., 0].astype(np.uint16) * 200).save("in/22.png")
    return "in"


def outputs(model, data, **options):
    return [(a["file"], a["y"].tolist()) for a in trtsmith.stream(model, data, **options)]


def test_files_of_all_kinds_give_what_they_give_on_the_cpu(engine, plans):
    assert outputs(engine, of_all_kinds()) == outputs(plans / "same.onnx", "in")


def test_listed_files_share_batches_as_a_folder_does(engine, monkeypatch):
    files, rows, start = sorted(Path(of_all_kinds()).iterdir()), [], engine._start

    def counted(inputs, turn):
        rows.append(len(inputs["x"]))
        return start(inputs, turn)

    monkeypatch.setattr(engine, "_start", counted)
    listed, batches = outputs(engine, files), rows[:]
    assert listed == outputs(engine, "in") and rows == 2 * batches and batches[0] == 4


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_damage_is_judged_as_on_the_cpu(engine, plans, ending):
    of_all_kinds()
    Path("in/05.jpg").write_bytes(Path("in/05.jpg").read_bytes()[:900] + ending)
    Path("in/06.jpg").write_bytes(Path("in/06.jpg").read_bytes()[:200] + ending)
    with pytest.raises(InputError, match=rf"0{6 if ending else 5}\.jpg.* is not an image"):
        outputs(engine, "in")
    expected = outputs(plans / "same.onnx", "in", skip_damaged=True)
    assert outputs(engine, "in", skip_damaged=True) == expected


@pytest.mark.parametrize(("count", "sizes"), [(3, [1]), (10, [4]), (131, [8])])
def test_a_run_needs_one_batch_size(engine, plans, count, sizes):
    pictures = [photo(20, 30, seed) for seed in range(count)]
    with trtsmith.load(plans / "same.onnx", device="cpu") as source:
        assert engine.predict(pictures) == source.predict(pictures)
    assert list({key[0][0] for worker in engine._workers for key in worker.met}) == sizes


def test_a_filled_batch_leaves_no_copies_in_the_arrays(machine, plans):
    found, expected = (
        trtsmith.run(plans / f"same.{end}", Path("in") if end == "onnx" else of_all_kinds())
        for end in ("engine", "onnx")
    )
    np.testing.assert_equal(found.arrays, expected.arrays)
    assert (found.samples, found.decoded_by) == (19, ("the CPU",))


@pytest.mark.gpu
def test_the_gpu_decodes_jpegs_only_where_the_answers_hold(plans):
    pytest.importorskip("nvidia.nvimgcodec")
    of_all_kinds()
    Path("in/05.jpg").write_bytes(Path("in/05.jpg").read_bytes()[:900])
    options = dict(batch="1:4:8", precision="fp32", tolerance=1e-5, exact_budget=0)
    trtsmith.build(plans / "same.onnx", "strict.engine", **options)
    with pytest.raises(trtsmith.ToleranceError, match="change the answer for"):
        trtsmith.run("strict.engine", "in", decoder="gpu", skip_damaged=True)
    found, expected = (
        trtsmith.run(plans / "same.engine", "in", decoder=each, skip_damaged=True)
        for each in ("gpu", "cpu")
    )
    assert (found.decoded_by, found.skipped) == (("nvJPEG", "the CPU"), ("05.jpg",))
    np.testing.assert_allclose(found.arrays["y"], expected.arrays["y"], atol=8 / 255)


def test_a_decoder_that_cannot_be_had_is_refused(plans):
    with pytest.raises(InputError, match="--decoder gpu needs an engine"):
        trtsmith.run(plans / "same.onnx", of_all_kinds(), decoder="gpu")
