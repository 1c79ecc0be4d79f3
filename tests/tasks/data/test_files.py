"""Images, volumes and folders as `--data`."""

import json
import sys
import tracemalloc
from pathlib import Path

import models
import nibabel
import numpy as np
import pytest
from PIL import Image

import trtsmith
from trtsmith import InputError

RGB = np.random.default_rng(0).integers(0, 4, (12, 16, 3), np.uint8) * np.uint8(85)
GREY = RGB[..., 0]


def read(path, shape=(1, 3, 12, 16), **options):
    return np.concatenate(list(trtsmith.read_data(path, shape, **options)))


def identity(shape):
    return models.save(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Identity(x) }}")


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "save", "clean"),
    [
        ("照片 1.PNG", Image.fromarray(RGB).save, RGB),
        ("grey.png", Image.fromarray(GREY).save, np.dstack([GREY] * 3)),
        ("palette.png", Image.fromarray(RGB).quantize(64).save, RGB),
        ("alpha.png", Image.fromarray(RGB).convert("RGBA").save, RGB),
        ("cmyk.Tiff", Image.fromarray(RGB).convert("CMYK").save, RGB),
        ("deep.png", Image.fromarray(GREY * np.uint16(257)).save, np.dstack([GREY] * 3)),
        ("turned.png", turned, RGB),
    ],
)
def test_an_untidy_image_among_stray_files_gives_what_a_clean_one_does(name, save, clean):
    Path("photos/__MACOSX").mkdir(parents=True)
    for stray in ("Thumbs.db", ".DS_Store", "._a.jpg", "notes.txt", "__MACOSX/a.png"):
        Path("photos", stray).write_text("junk")
    save(f"photos/{name}")
    np.testing.assert_allclose(read("photos")[0], clean.transpose(2, 0, 1) / 255, atol=1e-6)


def test_layout_size_order_and_scale():
    Image.fromarray(RGB).save("a.png")
    options = {"bgr": True, "mean": "0.1,0.2,0.3", "std": 0.5}
    expected = (RGB[..., ::-1] / 255 - [0.1, 0.2, 0.3]) / 0.5
    np.testing.assert_allclose(read("a.png", (1, None, None, 3), **options)[0], expected, atol=1e-5)
    assert read("a.png", (1, 1, 20, 30)).shape == (1, 1, 20, 30)
    np.testing.assert_allclose(
        read("a.png", (1, 12, 12, 3), fit="crop")[0] * 255, RGB[:, 2:14], atol=1e-3
    )
    boxed = read("a.png", (1, 16, 16, 3), fit="letterbox")[0] * 255
    np.testing.assert_allclose(
        boxed, np.pad(RGB, [(2, 2), (0, 0), (0, 0)], constant_values=114), atol=1e-3
    )


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (b"<html>", {}, r"a\.jpg' is not an image.*HTML"),
        (b"\xff\xd8\xff\xe0", {}, r"a\.jpg' is not an image.*cut off"),
        (b"", {"fit": "zoom"}, "no way to fit"),
        (b"", {"clip": "1,99"}, "apply to volumes"),
    ],
)
def test_bad_images_and_options(content, options, words):
    Path("a.jpg").write_bytes(content)
    with pytest.raises(InputError, match=words):
        read("a.jpg", **options)


def photos(count=5):
    Path("photos").mkdir()
    for index in range(count):
        Image.fromarray(np.roll(RGB, index, 0)[index % 2 :]).save(f"photos/{index}.png")
    return "photos"


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_preprocessing_is_recorded_and_run_repeats_it(cli, on_gpu):
    flags = "--fit=letterbox", "--bgr", "--mean=0.5", "--std=0.25"
    cli(
        "build",
        identity("N,3,16,16"),
        "-o",
        "m.engine",
        "--batch=1:2:4",
        "--data",
        photos(),
        "--record-paths",
        *flags,
        gpu=on_gpu,
    )
    manifest = json.loads(Path("m.engine.json").read_text())
    assert (manifest["preprocessing"]["fit"], manifest["verification"]["real_samples"]) == (
        "letterbox",
        5,
    )
    cli(
        "run",
        *(["m.engine"] if on_gpu else ["model.onnx", *flags]),
        "--data=photos",
        "-o",
        "out.npz",
        gpu=on_gpu,
    )
    saved, expected = (
        np.load("out.npz"),
        read("photos", (1, 3, 16, 16), fit="letterbox", bgr=True, mean=0.5, std=0.25),
    )
    np.testing.assert_allclose(saved["y"], expected, atol=2e-3)
    assert saved["source_files"].tolist() == [f"{index}.png" for index in range(5)]
    cli(*manifest["command"][1:], "-o", "again.engine")


def test_a_calibration_brings_its_preprocessing_along():
    options = {"precision": "int8", "batch": 2, "tolerance": 0.5}
    text = "(float[N,3,16,16] x) => (float[N,3,16,16] y) { y = MatMul(x, w) }"
    source = models.save(text, w=models.random(16, 16))
    trtsmith.export(source, "m.onnx", data=photos(), bgr=True, save_calibration="c.npz", **options)
    trtsmith.build(source, "m.engine", calibration="c.npz", targets=["sm86"], **options)
    assert json.loads(Path("m.engine.json").read_text())["preprocessing"]["bgr"] is True


def test_files_of_mixed_sizes_keep_their_names_and_a_bad_one_is_named():
    Path("in").mkdir()
    for name, shape in (("a", (2, 3)), ("乙", (1, 5))):
        np.save(f"in/{name}.npy", models.random(*shape))
    arrays = trtsmith.run(identity("N,T"), "in", "out.npz").arrays
    assert list(arrays) == ["y/a.npy", "y/乙.npy", "source_files"]
    np.testing.assert_array_equal(arrays["y/乙.npy"], np.load("in/乙.npy"))
    with pytest.raises(InputError, match=r"'乙\.npy': The shape is out of range"):
        trtsmith.run(identity("N,3"), "in", "out.npz")
    Image.fromarray(RGB).save("in/c.png")
    with pytest.raises(InputError, match=r"arrays \(a\.npy\) and images \(c\.png\)"):
        trtsmith.run("model.onnx", "in")


def test_memory_is_flat_in_the_number_of_files():
    def peak(count):
        Path(str(count)).mkdir()
        for index in range(count):
            np.save(f"{count}/{index}.npy", np.ones((1, 1 << 18), np.float32))
        tracemalloc.start()
        trtsmith.run(identity("N,T"), str(count), "out.npz")
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(100) < peak(10) + 2e6


AFFINE = np.array([[0, 2, 0, 5], [-1, 0, 0, 7], [0, 0, 3, 9], [0, 0, 0, 1.0]])
MRI = {"modalities": "t1ce,flair,t1", "clip": "1,99", "standardise": True, "background": -9}


def patient(name, shape=(20, 18, 5), affine=AFFINE, endings=("flair", "t1", "T1ce", "seg")):
    Path("brats", name).mkdir(parents=True, exist_ok=True)
    volumes = {}
    for seed, ending in enumerate(endings):
        volumes[ending] = voxels = np.random.default_rng(seed).integers(1, 900, shape, np.int16)
        voxels[:4] = 0
        nibabel.Nifti1Image(voxels, affine).to_filename(
            f"brats/{name}/{name}_{ending}.nii{'.gz' * (seed % 2)}"
        )
    return volumes


def test_modalities_become_channels_and_predictions_a_volume_on_the_same_grid():
    volumes = patient("病人_1")
    trtsmith.run(identity("N,3,20,18"), "brats", "out.nii.gz", **MRI)
    written = nibabel.load("out.nii.gz")
    np.testing.assert_array_equal(written.affine, AFFINE)
    for channel, ending in enumerate(("T1ce", "flair", "t1")):
        clipped = np.clip(raw := volumes[ending], *np.percentile(raw, [1, 99]))
        expected = np.where(raw != 0, (clipped - clipped[4:].mean()) / clipped[4:].std(), -9)
        np.testing.assert_allclose(written.get_fdata()[..., channel], expected, atol=1e-4)
    assert read("brats", (1, 3, None, None, None), **MRI).shape == (1, 3, 20, 18, 5)
    result = trtsmith.export("model.onnx", "m.onnx", batch="1:2:4", data="brats", **MRI)
    assert result.verification.real_samples == 5


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda: patient("b", endings=("flair", "t1")), "b' has no file for the modality t1ce"),
        (
            lambda: patient("a", (20, 18, 6), endings=("flair",)),
            r"a_flair\.nii' \(20, 18, 6\) is not on the grid",
        ),
        (
            lambda: patient("a", affine=np.eye(4), endings=("flair",)),
            r"a_flair\.nii'.*affines differ",
        ),
        (
            lambda: Path("brats/a/a_t1.nii.gz").write_bytes(b"\x1f\x8b"),
            r"a_t1\.nii\.gz' is not a NIfTI",
        ),
    ],
)
def test_a_faulty_case_is_refused_by_name(spoil, words):
    patient("a")
    spoil()
    with pytest.raises(InputError, match=words):
        read("brats", (1, 3, 20, 18), **MRI)


def test_what_run_wrote_for_a_folder_with_links_serves_as_its_reference():
    Path("all").mkdir()
    Path("all/linked").symlink_to(Path(photos()).absolute())
    Path("photos/loop").symlink_to(Path("all").absolute())
    trtsmith.run(identity("N,3,8,8"), "all", "out.npz")
    result = trtsmith.export("model.onnx", "m.onnx", batch="1:2:4", data="all", reference="out.npz")
    assert (result.verification.real_samples, result.verification.error) == (5, 0)


def test_options_that_would_do_nothing_are_refused():
    with pytest.raises(InputError, match="--fit has none to aim for"):
        trtsmith.run(identity("N,3,H,W"), photos(), fit="crop")
    source = models.save("(int32[N,3,H,W] x) => (int32[N,3,H,W] y) { y = Neg(x) }")
    assert trtsmith.run(source, "photos/0.png").arrays["y"].min() == -255
    with pytest.raises(InputError, match="takes whole pixels"):
        trtsmith.run(source, "photos", mean=0.5)


def test_every_visible_file_is_read_or_named(caplog):
    Path(photos(1), "__background__").mkdir()
    Image.fromarray(RGB).save("photos/__background__/b.png")
    for name in ("c.psd", "Thumbs.db"):
        Path("photos", name).write_text("other")
    note = "Files of other kinds are left out (1): 'c.psd'."
    result = trtsmith.run(identity("N,3,8,8"), "photos")
    assert result.arrays["source_files"].tolist() == ["0.png", "__background__/b.png"]
    assert result.notes == tuple(caplog.messages) == (note,)
    assert note in trtsmith.export("model.onnx", "m.onnx", batch=2, data="photos").notes


def test_a_case_with_other_endings_is_named():
    patient("a")
    patient("b", endings=("t1w", "t2w"))
    assert trtsmith.run(identity("N,3,20,18"), "brats", **MRI).notes == (
        "Cases with none of the --modalities are left out (1): 'b/b'.",
    )


@pytest.mark.parametrize("order", [("t1", "post_t1"), ("post_t1", "t1")])
def test_the_longest_ending_names_the_modality(order):
    volumes = patient("a_1", endings=order)
    found = read("brats", (1, 2, None, None, None), modalities=order)
    np.testing.assert_array_equal(found[0], [volumes[ending] for ending in order])


@pytest.mark.parametrize(("code", "unit"), [(63, "unknown"), (58, "mm")])
def test_undefined_units_do_not_stop_a_volume(code, unit):
    image = nibabel.Nifti1Image(models.random(4, 6, 2), AFFINE)
    image.header["xyzt_units"] = code
    image.to_filename("v.nii")
    trtsmith.run(identity("N,1,4,6"), "v.nii", "out.nii")
    assert nibabel.load("out.nii").header.get_xyzt_units()[0] == unit


@pytest.mark.parametrize("name", ["a.png", "a.npy", "a.nii"])
@pytest.mark.parametrize("looping", [False, True])
def test_a_broken_link_is_called_that(name, looping):
    Path("in").mkdir()
    Path("in", name).symlink_to(name if looping else "gone")
    for path in ("in", f"in/{name}"):
        with pytest.raises(InputError, match=f"{name}' is a broken link"):
            trtsmith.run(identity("N,3,8,8"), path, "out.npz")


@pytest.mark.parametrize("name", ["a.pdf", "a.txt", "a.csv"])
def test_a_file_of_another_kind_is_not_called_damaged(name):
    Path(name).write_text("1,2\n")
    with pytest.raises(InputError, match=r"no kind of data.*\.npz.*\.png.*\.nii"):
        trtsmith.run(identity("N,2"), name)
    with pytest.raises(InputError, match=f"is a {name[1:]} file, not an ONNX model"):
        trtsmith.inspect(name)


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "IMG_2.jpg"])
def test_a_heic_photo_is_read_or_its_decoder_named(name, monkeypatch):
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(Image.new("RGB", (64, 64), (200, 40, 10))).save(name, quality=100)
    found = next(trtsmith.read_data(name, (1, 3, 8, 8), pixel_scale=255))
    np.testing.assert_allclose(found[0, :, 4, 4], (200, 40, 10), atol=3)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"is a HEIC photo.*trtsmith\[heic\]"):
        next(trtsmith.read_data(name, (1, 3, 8, 8)))


@pytest.mark.parametrize("whole", ["data", "reference"])
def test_one_file_pairs_up_with_a_list_of_batches(whole):
    x = models.random(6, 16)
    given = {"data": x, "reference": models.reference(models.mlp(), x=x)["y"]}
    np.save("whole.npy", given[whole])
    (listed,) = given.keys() - {whole}

    def export(*ends):
        sides = {whole: "whole.npy", listed: np.split(given[listed], ends)[:-1]}
        return trtsmith.export("model.onnx", "m.onnx", batch="1:2:4", **sides).verification

    assert (export(2, 3, 6).real_samples, export(2, 3, 6).error < 1e-6) == (6, True)
    with pytest.raises(InputError, match="differ in their number of samples"):
        export(2, 4)
