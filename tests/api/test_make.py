import json
import shutil
from pathlib import Path

import models
import numpy as np
import pytest
from models import random

import trtsmith
from trtsmith import InputError
from trtsmith.api.project.file import read_project

PROJECT = """
[defaults]
batch = "1:2:4"
exact_budget = 0
targets = ["sm86"]

[models.a]
source = 'nets\\a.onnx'
output = "out/a.engine"
data = "samples"

[models.b]
source = "nets/b.onnx"
output = "out/b.engine"
precision = "fp32"
"""


@pytest.fixture
def project():
    for folder in ("p/nets", "p/samples"):
        Path(folder).mkdir(parents=True)
    for name in "ab":
        models.mlp(f"p/nets/{name}.onnx")
    np.save("p/samples/one.npy", random(4, 16))
    Path("p/trtsmith.toml").write_text(PROJECT, "utf-8-sig", newline="\r\n")  # As on Windows.
    return Path("p/trtsmith.toml")


def reasons(project, **options):
    return {m.name: m.reason for m in trtsmith.make(project, **options).models if m.built}


def test_only_what_changed_is_built_and_the_reason_is_given(project, cli, monkeypatch):
    assert reasons(project) == dict.fromkeys("ab", "it was never built")
    assert reasons(project) == {}
    shutil.copytree("p", "checkout")
    found = cli("make", "checkout/trtsmith.toml", "--json", gpu=True).json
    assert [(m["name"], m["built"]) for m in found["models"]] == [("a", False), ("b", False)]

    np.save("p/samples/two.npy", random(4, 16, seed=1))
    project.write_text(PROJECT.replace("fp32", "fp16"))
    assert reasons(project) == {"a": "its data changed", "b": "its options changed: precision"}
    models.mlp("p/nets/a.onnx", b1=random(32, seed=8))
    Path("p/out/b.engine").write_bytes(b"")
    assert reasons(project) == {"a": "its source changed", "b": "its engine is damaged"}
    monkeypatch.setattr(
        "trtsmith.api.project.staleness.installed_packages", lambda: {"tensorrt-rtx": "9"}
    )
    assert reasons(project, only="b") == {"b": "TensorRT changed"}


def test_external_weights_count_as_the_source(project):
    def save(seed):
        Path("p/nets/b.data").unlink(missing_ok=True)
        model = models.onnx.load(models.mlp(w1=random(16, 32, seed=seed)))
        models.onnx.save(model, "p/nets/b.onnx", save_as_external_data=True, location="b.data")

    save(1)
    assert reasons(project, only="b")
    save(2)
    assert reasons(project, only="b") == {"b": "its source changed"}


def test_one_failure_leaves_the_others_and_the_earlier_files(project, cli):
    reasons(project, only="a")
    before = {file: file.read_bytes() for file in Path("p/out").iterdir()}
    Path("p/nets/a.onnx").write_text("<html>")
    first, second = cli("make", project, "--json", status=2).json["models"]
    assert (first["built"], second["built"]) == (False, True)
    assert "HTML page" in first["error"]
    assert all(file.read_bytes() == content for file, content in before.items())
    assert json.loads(Path("p/out/b.engine.json").read_text())["precision"] == "fp32"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("precision =", "precison =", r"\[models.b\] has the unknown key 'precison'.*'precision'"),
        ("targets =", "target =", "nearest known is 'targets'"),
        ("[defaults]", "[default]", "nearest known is 'defaults'"),
        ('"nets/b.onnx"', '"nets\\b.onnx"', "single quotes"),
        ('"nets/b.onnx"', '"nets\\model.onnx"', "not valid TOML.*single quotes"),
        ('precision = "fp32"', 'tune = "false"', "true or false"),
        ("out/b.engine", "out/a.engine", "same output"),
        ("[defaults]", "[defaults]\nreport = 'r.html'", "'a' and 'b' have the same report"),
        ('precision = "fp32"', "report = 'out/a.engine.json'", "the same report"),
        ('precision = "fp32"', "save_onnx = 'nets/a.onnx'", "'a' reads .* which 'b' would replace"),
        (
            'precision = "fp32"',
            "report = 'samples/one.npy'",
            "'a' reads .* which 'b' would replace",
        ),
        ('precision = "fp32"', "report = 'trtsmith.toml'", "is the project file"),
        ('precision = "fp32"', "batches = " + "[" * 5000, "not valid TOML"),
        ('output = "out/b.engine"', "", "has no output"),
    ],
)
def test_a_fault_in_the_file_is_named(project, old, new, words):
    project.write_text(PROJECT.replace(old, new))
    with pytest.raises(InputError, match=words):
        trtsmith.make(project)


def test_a_file_from_powershell_is_read(project):
    plain = read_project(project)
    project.write_text(PROJECT, "utf-16")
    assert read_project(project) == plain


def test_a_later_model_may_start_from_what_an_earlier_one_saves(project):
    saving = PROJECT.replace('data = "samples"', 'save_onnx = "out/a.onnx"')
    project.write_text(saving.replace("nets/b.onnx", "out/a.onnx"))
    assert [len(reasons(project)) for _ in range(2)] == [2, 0]


def test_data_that_changes_during_the_build_and_back_is_not_called_up_to_date(project, monkeypatch):
    real, file = trtsmith.build, Path("p/samples/one.npy")

    def on_other_data(*arguments, **options):
        before = file.read_bytes()
        np.save(file, random(4, 16, seed=5))
        result = real(*arguments, **options)
        file.write_bytes(before)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(trtsmith, "build", on_other_data)
        assert "changed during the build" in trtsmith.make(project, only="a").models[0].notes[-1]
    assert reasons(project, only="a") == {"a": "its files changed during its last build"}
    assert reasons(project, only="a") == {}


def test_code_may_read_anything_so_its_engine_is_never_up_to_date(project):
    Path("p/plugin.py").write_text("")
    project.write_text(PROJECT + "plugins = ['plugin.py']")
    assert reasons(project, only="b")
    assert "a Python plugin, in which no change can be seen" in reasons(project, only="b")["b"]


@pytest.mark.frameworks
def test_a_factory_is_built_again_from_the_weights_that_it_reads():
    pytest.importorskip("torch")
    Path("net.py").write_text(
        "import numpy, torch\ndef make():\n    layer = torch.nn.Linear(8, 4, bias=False)\n"
        "    layer.weight.data = torch.from_numpy(numpy.load('w.npy'))\n    return layer"
    )
    Path("trtsmith.toml").write_text(
        "[models.m]\nsource = 'net.py:make'\noutput = 'm.engine'\nshapes = {input = '2,8'}\n"
        "targets = 'sm86'\nsave_onnx = 'm.onnx'\nopset = 17"
    )
    for seed in (1, 2):
        np.save("w.npy", weights := random(4, 8, seed=seed))
        assert reasons("trtsmith.toml")
        found = trtsmith.load("m.onnx")(x := random(2, 8))["output"]
        assert models.error(found, x @ weights.T) < 1e-2


def test_a_factory_in_a_file_is_a_path_and_one_in_a_module_is_not(project):
    project.write_text(
        PROJECT.replace("nets\\a.onnx", "nets.py:make").replace("nets/b.onnx", "pkg.nets:make")
    )
    sources = [model.source for model in read_project(project)]
    assert sources == [f"{Path('p/nets.py').absolute()}:make", "pkg.nets:make"]


def test_lists_links_and_damaged_samples(project):
    for version in (1, 2):
        Path(f"p/v{version}").mkdir()
        model = models.onnx.load(models.mlp(w1=random(16, 32, seed=version)))
        models.onnx.save(model, f"p/v{version}/a.onnx", save_as_external_data=True, location="w")
    project.write_text(
        PROJECT.replace('"samples"', '["samples/one.npy"]').replace("nets\\a", "now/a")
    )
    Path("p/now").symlink_to("v1")
    assert reasons(project, only="a")
    Path("p/now").unlink()
    Path("p/now").symlink_to("v2")
    assert reasons(project, only="a") == {"a": "its source changed"}
    Path("p/out/a.engine.samples").write_text("junk")
    assert reasons(project, only="a") == {"a": "'a.engine.samples' is missing or damaged"}
