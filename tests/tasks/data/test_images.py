"""Images of more than 8 bits, and the scale of the mean."""

import struct
import zlib
from pathlib import Path

import models
import numpy as np
import pytest
import tifffile
from PIL import Image

import trtsmith
from trtsmith.formats.options.groups import Preprocessing

LEVELS = np.arange(4096).reshape(64, 64)


def fed(path, dtype="float", shape="1,1,H,W", **options):
    """Return what a model is given, and the run's notes."""
    source = models.save(f"({dtype}[{shape}] x) => ({dtype}[{shape}] y) {{ y = Identity(x) }}")
    result = trtsmith.run(source, path, **options)
    return result.arrays["y"][0], " ".join(result.notes)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
@pytest.mark.parametrize("step", [1, 16])
def test_twelve_and_sixteen_bits_keep_their_levels(name, step):
    Image.fromarray(values := (LEVELS * step).astype(np.uint16)).save(name)
    floats, notes = fed(name)
    np.testing.assert_allclose(floats[0], values / 65535, rtol=1e-6)
    assert "65535 is white" in notes
    for dtype in ("uint16", "int32"):
        np.testing.assert_array_equal(fed(name, dtype, "1,3,H,W")[0], [values] * 3)
    narrow, notes = fed(name, "uint8")
    np.testing.assert_array_equal(narrow[0], np.round(values / 257))
    assert "scaled to 255" in notes


def test_a_pgm_states_its_own_white():
    Path("a.pgm").write_bytes(b"P5 64 64 4095\n" + LEVELS.astype(">u2").tobytes())
    np.testing.assert_array_equal(fed("a.pgm", "uint16")[0][0], LEVELS)
    np.testing.assert_allclose(fed("a.pgm")[0][0], LEVELS / 4095, rtol=1e-6)


@pytest.mark.parametrize("values", [np.int32(LEVELS * 99 - 1000), np.float32(LEVELS / 7)])
def test_values_with_no_white_are_not_scaled(values):
    Image.fromarray(values).save("a.tif")
    floats, notes = fed("a.tif", mean=100, std=4)
    np.testing.assert_allclose(floats[0], (values - 100) / 4, rtol=1e-6)
    assert "not scaled" in notes
    with pytest.raises(trtsmith.InputError, match="cannot hold"):
        fed("a.tif", "uint8")


def test_sixteen_bit_colour_keeps_its_low_bytes():
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    values = np.random.default_rng(0).integers(0, 65536, (5, 6, 3)).astype(">u2")
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in values))
    chunks = b"IHDR" + struct.pack(">II5B", 6, 5, 16, 2, 0, 0, 0), b"IDAT" + rows, b"IEND"
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))
    np.testing.assert_array_equal(fed("a.png", "uint16", "1,H,W,3", bgr=True)[0], values[..., ::-1])
    np.testing.assert_allclose(fed("a.png")[0][0], values @ [0.299, 0.587, 0.114] / 65535, 1e-5)


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_tiff_is_turned_upright(compression, dtype, channels):
    values = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (5, 6, channels), dtype)
    how = {"photometric": "rgb", "extrasamples": [2] * (channels - 3)} if channels > 1 else {}
    for orientation, turns in {1: 0, 3: 2, 6: -1, 8: 1}.items():
        tags = [(274, "H", 1, orientation)]
        tifffile.imwrite("a.tif", values.squeeze(), compression=compression, extratags=tags, **how)
        upright, _ = fed("a.tif", "uint16", f"1,H,W,{channels}")
        np.testing.assert_array_equal(upright, np.rot90(values, turns))


def test_a_tiff_may_hold_one_colour_after_the_other():
    planes = np.random.default_rng(0).integers(0, 65536, (3, 20, 30), np.uint16)
    tifffile.imwrite("a.tif", planes, photometric="rgb", planarconfig="separate", compression="lzw")
    np.testing.assert_array_equal(fed("a.tif", "uint16", "1,3,H,W")[0], planes)


def test_wide_images_are_resized_between_bars_of_the_same_grey():
    Image.fromarray(np.full((4, 8), 1001, np.uint16)).save("a.png")
    boxed, _ = fed("a.png", "uint16", "1,1,16,16", fit="letterbox")
    assert boxed[0, :, 0].tolist() == [114 * 257] * 4 + [1001] * 8 + [114 * 257] * 4


@pytest.mark.parametrize(
    ("options", "white", "expected"),
    [
        ({"mean": 0.4, "std": 0.2}, 1, 2),
        ({"mean": 0.4, "std": 2}, 1, 0.2),
        ({"mean": 102, "std": 51}, 255, 2),
        ({"mean": 104}, 255, 100),
        ({"std": 255}, 255, 0.8),
        ({"mean": 102 * 257, "std": 51 * 257}, 65535, 2),
    ],
)
def test_the_mean_works_on_any_scale_and_the_result_says_which(options, white, expected):
    note = f"for pixels from 0 to {white}."
    for value in (np.uint8(204), np.uint16(204 * 257)):
        Image.fromarray(np.full((8, 8), value)).save("a.png")
        floats, notes = fed("a.png", shape="1,1,8,8", **options)
        np.testing.assert_allclose(floats, expected, rtol=1e-5)
        assert note in notes
    result = trtsmith.export("model.onnx", "m.onnx", uint8_images="x", **options)
    assert note in " ".join(result.notes)
    pixels = np.full((1, 8, 8, 1), 204, np.uint8)
    np.testing.assert_allclose(models.reference("m.onnx", x=pixels)["y"], expected, rtol=1e-5)


@pytest.mark.parametrize(("mean", "std"), [(123.7, 0.229), (0.485, 58.4)])
def test_a_mean_and_a_deviation_of_two_scales_are_refused_only_when_used(mean, std):
    assert Preprocessing(mean=mean, std=std).given()  # A stored manifest may hold them.
    Image.new("L", (8, 8)).save("a.png")
    with pytest.raises(trtsmith.InputError, match="differ in scale"):
        list(trtsmith.read_data("a.png", (1, 1, 8, 8), mean=mean, std=std))
