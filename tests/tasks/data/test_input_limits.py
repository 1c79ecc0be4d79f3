"""Huge or odd input ends soon, in a process whose memory and time are capped."""

import io
import json
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import models
import nibabel
import numpy as np
import pytest
import texts
from PIL import Image

from trtsmith.tasks.data.limits import MAX_LINE

pytest.importorskip("resource")

# It runs the job on a usual file first, so that the caps count only what the odd one adds.
CAPPED = """
import json, resource, sys, time, psutil, trtsmith
model, usual, odd, options = json.loads(sys.argv[1])
trtsmith.run(model, usual, "usual.jsonl", **options)
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (500 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10,) * 2)
try:
    print(trtsmith.run(model, odd, "odd.jsonl", **options).samples, "answered")
except trtsmith.InputError as error:
    print(error)
"""


def outcome(model, usual, odd, **options):
    job = json.dumps([str(model), usual, odd, options])
    return subprocess.check_output([sys.executable, "-c", CAPPED, job], text=True)


@pytest.mark.parametrize(
    ("word", "size", "words"),
    [
        ("a b ", MAX_LINE, "1 answered"),
        ("a", MAX_LINE, "needs more than 1,048,576 characters to be tokenised"),
        ("a b ", 100 << 20, "Line 1 of 'odd.txt' has more than 16,777,216 characters"),
    ],
)
def test_a_long_line(word, size, words):
    Path("usual.txt").write_text("a b")
    Path("odd.txt").write_text(word * (size // len(word)))
    assert words in outcome(texts.counter(), "usual.txt", "odd.txt")


@pytest.mark.parametrize(("longest", "words"), [(480_000, "1 answered"), (None, "3600 seconds")])
def test_ten_hours_of_audio(longest, words):
    for name, seconds in (("usual.wav", 1), ("odd.wav", 36_000)):
        with open(name, "wb") as file:
            form = struct.pack("<IHHIIHH", 16, 1, 1, 16000, 32000, 2, 16)
            size = 32000 * seconds
            file.write(b"RIFF%bWAVEfmt %bdata%b" % (struct.pack("<I", size + 36), form, struct.pack("<I", size)))  # fmt: skip
            file.truncate(44 + size)
    assert words in outcome(texts.listener(longest=longest), "usual.wav", "odd.wav")


@pytest.mark.parametrize(
    ("size", "options", "words"),
    [
        ((20_000, 1), dict(fit="crop"), "1 answered"),
        ((1, 60_000), dict(fit="crop", resample="opencv"), "1 answered"),
        ((1, 5_000_000), {}, "too many pixels: the limit is 178,956,970, and 65,535 a side"),
        ((20_000, 20_000), {}, "too many pixels"),
    ],
)
def test_a_thin_or_huge_picture(size, options, words):
    model = models.save("(float[1,3,224,224] x) => (float[1,3] y) { y = ReduceMax<axes=[2,3], keepdims=0>(x) }")  # fmt: skip
    Image.new("RGB", (300, 300)).save("usual.png")
    Image.new("1", size, 1).save("odd.png")
    assert words in outcome(model, "usual.png", "odd.png", **options)
    assert "answered" not in words or json.loads(Path("odd.jsonl").read_text())["y"] == [1, 1, 1]


def test_an_array_that_claims_to_be_huge():
    model = models.save("(float[N,T] x) => (float[N,T] y) { y = Neg(x) }")
    np.save("usual.npy", models.random(1, 4))
    claim = {"descr": "<f4", "fortran_order": False, "shape": (4, 1 << 30)}
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), claim)
    with zipfile.ZipFile("odd.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    assert "16 GiB for one call, and the limit is 8" in outcome(model, "usual.npy", "odd.npz")


def test_a_volume_that_claims_to_be_huge():
    model = models.save("(float[N,1,H,W] x) => (float[N,1,H,W] y) { y = Neg(x) }")
    nibabel.Nifti1Image(models.random(4, 4, 2), np.eye(4)).to_filename("usual.nii")
    content = bytearray(Path("usual.nii").read_bytes())
    content[42:48] = struct.pack("<3h", 3000, 3000, 3000)
    Path("odd.nii").write_bytes(content)
    assert "a volume may take 8 GiB" in outcome(model, "usual.nii", "odd.nii")
