"""What is shipped holds neither the user's data nor the names of their files."""

import json
import shutil
from pathlib import Path

import models
import numpy as np
import onnx
import pytest

import trtsmith
from trtsmith.core.files import cache_folder
from trtsmith.formats.planfile import PlanFile

DATA = models.random(20, 16, seed=3)
OPTIONS = dict(
    data="secret/samples", labels="secret/labels.txt", plugins=["secret/kernel.py"], decode="classes",
    batch="1:2:4", exact_budget=0, targets="sm86",
)  # fmt: skip


@pytest.fixture(autouse=True)
def files():
    Path("secret/samples").mkdir(parents=True)
    np.save("secret/samples/secret.npy", DATA)
    Path("secret/samples/secret biopsy.pdf").write_text("left out")
    Path("secret/labels.txt").write_text("\n".join("abcdefghijklmnop"))
    Path("secret/kernel.py").write_text("")
    model = onnx.load(models.mlp("secret/secret.onnx"))
    model.graph.node[0].doc_string = model.graph.doc_string = model.doc_string = (
        "File secret/net.py, line 3"
    )
    onnx.helper.set_model_props(model, {"description": "A model trained on secret/data.yaml"})
    onnx.save(model, "secret/secret.onnx", save_as_external_data=True, location="secret.bin")


def leaks(folder):
    private = [b"secret", str(Path.cwd()).encode(), *(row.tobytes() for row in DATA)]
    shipped = [file for file in Path(folder).rglob("*") if file.is_file()]
    assert shipped
    return [file.name for file in shipped if any(each in file.read_bytes() for each in private)]


def test_no_job_ships_them():
    trtsmith.build("secret/secret.onnx", "out/m.engine", save_onnx="out/given.onnx", **OPTIONS)
    trtsmith.export("secret/secret.onnx", "out/m.onnx", batch=2, data="secret/samples")
    for model in ("out/m.engine", "secret/secret.onnx"):
        trtsmith.package(model, "out/repository", name=Path(model).suffix[1:])
    table = OPTIONS | {"source": "secret/secret.onnx", "output": "out/made.engine"}
    lines = (f"{key} = {json.dumps(value)}" for key, value in table.items())
    Path("trtsmith.toml").write_text("\n".join(["[models.m]", *lines]))
    assert trtsmith.make().passed
    assert leaks("out") == []


def test_the_user_may_ask_for_either():
    options = OPTIONS | dict(store_samples="data", record_paths=True)
    trtsmith.build("secret/secret.onnx", "out/m.engine", **options)
    trtsmith.package("out/m.engine", "repository")
    assert sorted(leaks("out")) == ["m.engine.json", "m.engine.samples"]
    assert sorted(leaks("repository")) == ["model.engine.json", "model.engine.samples"]


def test_only_the_machine_that_built_it_can_spell_its_command():
    trtsmith.build("secret/secret.onnx", "m.engine", **OPTIONS)
    assert f"--data {Path('secret/samples').absolute()}" in PlanFile.read(Path("m.engine")).rebuild_command  # fmt: skip
    shutil.rmtree(cache_folder("builds"))
    command = PlanFile.read(Path("m.engine")).rebuild_command
    assert command.startswith("trtsmith build SOURCE -o m.engine") and "--data DATA" in command
