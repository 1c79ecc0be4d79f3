"""Output paths that must not be written."""

import os
from pathlib import Path

import models
import pytest

import trtsmith
from trtsmith import InputError

X = models.random(2, 16)
JOBS = {
    "build": lambda path: trtsmith.build("model.onnx", path, batch=2),
    "export": lambda path: trtsmith.export("model.onnx", path, batch=2),
    "run": lambda path: trtsmith.run("model.onnx", X, path),
    "save_onnx": lambda path: trtsmith.build("model.onnx", "m.engine", batch=2, save_onnx=path),
    "inspect": lambda path: trtsmith.inspect("model.onnx", report=path),
    "verify": lambda path: trtsmith.verify("model.onnx", "model.onnx", batch=2, report=path),
    "bench": lambda path: trtsmith.bench("model.onnx", batch=2, report=path),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("path", ["pipe", "link"])
def test_a_pipe_is_never_replaced(job, path):
    models.mlp()
    os.mkfifo("pipe")
    os.symlink("pipe", "link")
    with pytest.raises(InputError, match="is a pipe or a device"):
        JOBS[job](path)
    assert Path(path).is_fifo()
    assert sorted(os.listdir()) == ["link", "model.onnx", "pipe"]


@pytest.mark.parametrize(
    ("job", "right", "path"),
    [
        (job, right, path)
        for job, right in [("build", "engine"), ("export", "onnx"), ("run", "npz")]
        for path in ["x.json", "x.PNG", "x.csv", "x.npy"]
        if (job, path) != ("run", "x.json")  # It writes answers there.
    ],
)
def test_a_name_of_another_format_is_refused_with_the_right_one(job, right, path):
    models.mlp()
    with pytest.raises(InputError, match=rf"End its name in \.{right}"):
        JOBS[job](path)
    assert os.listdir() == ["model.onnx"]
