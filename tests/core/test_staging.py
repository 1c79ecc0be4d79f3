"""Output paths that must not be written."""

import os
from pathlib import Path

import mock_hub
import models
import numpy as np
import onnx
import pytest

import trtsmith
from trtsmith import InputError
from trtsmith.frontends.hub.folders import saved_model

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


READ = {
    "labels.txt": lambda path: trtsmith.build("m.onnx", "m.engine", batch=2, decode="classes", labels="labels.txt", report=path),
    "plugin.py": lambda path: trtsmith.build("m.onnx", "m.engine", batch=2, plugins="plugin.py", save_onnx=path),
    "run weights": lambda path: trtsmith.run("m.onnx", X, path),
    "inspect weights": lambda path: trtsmith.inspect("m.onnx", report=path),
    "inspect model.onnx": lambda path: trtsmith.inspect(trtsmith.build("model.onnx", "m.engine", batch=2, targets="sm86").path, report=path),
    "bench weights": lambda path: trtsmith.bench("m.onnx", batch=2, report=path),
    "verify weights": lambda path: trtsmith.verify("model.onnx", "m.onnx", batch=2, report=path),
    "x.npz": lambda path: trtsmith.run("m.onnx", iter(["x.npz"]), path),
}  # fmt: skip


@pytest.mark.parametrize("job", READ)
@pytest.mark.parametrize("by_link", [False, True])
def test_no_job_writes_over_what_it_reads(job, by_link):
    onnx.save(onnx.load(models.mlp()), "m.onnx", save_as_external_data=True, location="weights")
    Path("labels.txt").write_text("\n".join("abcdefghijklmnop"))
    Path("plugin.py").write_text("pass")
    np.savez("x.npz", x=X)
    before, _ = (file := Path(job.split()[-1])).read_bytes(), os.symlink(".", "here")
    with pytest.raises(InputError, match="already reads or writes"):
        READ[job](Path("here" * by_link) / file)
    assert file.read_bytes() == before


def test_a_link_that_leaves_the_models_folder_is_not_read():
    Path("in").mkdir()
    onnx.save(onnx.load(models.mlp()), "in/m.onnx", save_as_external_data=True, location="w")
    Path("in/w").symlink_to(Path("in/w").rename("private").absolute())
    (folder := mock_hub.classifier("saved")).joinpath("vocab.txt").unlink()
    (folder / "vocab.txt").symlink_to("../private")
    for source in ("in/m.onnx", folder):
        with pytest.raises(
            InputError, match=r"is a link to '.*private', outside the model's folder"
        ):
            trtsmith.export(source, "out.onnx", batch=2)


@pytest.mark.parametrize("store", ["hub/models--a--b/blobs", "hub/blobs/7f"])
def test_the_hubs_cache_may_link_to_its_blobs(store):
    folder = mock_hub.classifier("hub/models--a--b/snapshots/123")
    Path(store).mkdir(parents=True)
    for file in list(folder.iterdir()):
        file.symlink_to(file.rename(f"{store}/{file.stem}").absolute())
    assert "vocab.txt" in saved_model(folder, with_code=False)[1].files
