"""The manual's commands and snippets run, and its links and options exist."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import mock_hub
import models
import nibabel
import numpy as np
import pictured
import pytest
import scenes
import typer.main
from PIL import Image

import trtsmith
from trtsmith.cli import app
from trtsmith.runtime.cuda import find_gpu

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "examples/README.md",
    *sorted(ROOT.glob("docs/**/*.md")),
]
MARKS = dict.fromkeys(("sources.md", "pytorch.md"), pytest.mark.frameworks)
ON_GPU = find_gpu() is not None


def blocks(page):
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL)


def what_the_reader_has():
    text = "(float[N,3,8,8] images) => (float[N,8,8,8] y) { y = Conv(images, w) }"
    for name in ("model.onnx", "other.onnx"):
        models.save(text, name, w=models.random(8, 3, 1, 1))
    trtsmith.build("model.onnx", "model.engine", batch="1:8:32", exact_budget=0)
    np.savez("samples.npz", images=(batch := models.random(4, 3, 8, 8)))
    models.save("(float[N,4,8,8] x) => (float[N,4,8,8] y) { y = Relu(x) }", "unet.onnx")
    Path("models.py").write_text(
        "import torch\nclass make_unet(torch.nn.Tanh):\n def forward(self, x): return x.tanh()"
    )
    pictured.detector("yolo.onnx", batch=1)
    for folder in ("photos", "patients"):
        Path(folder).mkdir()
    Image.effect_noise((20, 10), 50).save("photos/a.jpg")
    for ending in ("flair", "t1", "t1ce", "t2"):
        nibabel.Nifti1Image(models.random(8, 8, 3), np.eye(4)).to_filename(
            f"patients/a_{ending}.nii"
        )
    return {"trtsmith": trtsmith, "batch": batch, "batches": [batch] * 2}


@pytest.fixture
def with_a_hub(page, monkeypatch):
    """Serve a tiny stand-in under each name that the page's commands have."""
    if not (named := re.findall(r"(?m)^trtsmith \w+ hf://(\S+)", page.read_text())):
        yield
        return
    pytest.importorskip("transformers")
    for name in named:
        mock_hub.classifier(f"hub/{name}")
    Path("examples").mkdir()
    for file in ("sentences.txt", "examples/sentences.txt"):
        Path(file).write_text("A very good film.\nBad.\n")
    Path("reviews.csv").write_text('id,review\n1,"Good, very good."\n')
    with mock_hub.serving(monkeypatch):
        yield


def a_classifier_and_its_photos():
    text = "(float[N,3,8,8] images) => (float[N,4] logits) { x = Flatten(images)  logits = MatMul(x, w) }"
    models.save(text, "classifier.onnx", w=models.random(192, 4))
    for index, pixels in enumerate(
        np.random.default_rng(0).integers(0, 256, (19, 8, 8, 3), np.uint8)
    ):
        Image.fromarray(pixels).save(f"photos/{index}.png")
    Path("photos/a.jpg").unlink()


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=MARKS.get(page.name, ()))
        for page in PAGES
        if page.name not in ("extending.md", "ray.md")  # These have tests of their own.
        and any(kind == "python" or "trtsmith " in text for kind, text in blocks(page))
    ],
)
def test_the_commands_and_snippets_run(page, cli, with_a_hub):
    """With no GPU, a step that executes an engine must say so, and nothing else may fail."""
    names = what_the_reader_has()
    for project in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL):
        Path("trtsmith.toml").write_text(project)
    if page.name == "sources.md":
        torch = pytest.importorskip("torch")
        torch.save({"scale": torch.ones(1)}, "last.pth")
        with Path("models.py").open("a") as file:
            file.write(
                "\n def __init__(self): super().__init__(); self.register_buffer('scale', torch.ones(1))"
            )
        names["x"] = torch.ones(1, 3, 64, 64)
        Path("ops.py").write_text(next(t for _, t in blocks(page) if t.startswith("# ops.py")))
        custom = models.proto("(float[N,8] x) => (float[N,8] y) { y = acme.Shift<by=2.0>(x) }")
        custom.opset_import.add(domain="acme", version=1)
        Path("custom.onnx").write_bytes(custom.SerializeToString())
    if page.name == "pytorch.md":
        pytest.importorskip("torch")
    if page.name == "medical-segmenter.md":
        text = "(float[N,1,8,8,8] x) => (float[N,3,8,8,8] y) { y = Conv(x, w) }"
        models.save(text, "organs.onnx", w=models.random(3, 1, 1, 1, 1))
        nibabel.Nifti1Image(models.random(12, 12, 9) * 99, np.eye(4)).to_filename("ct.nii.gz")
    if page.name == "int8.md":
        a_classifier_and_its_photos()
    if page.name == "detector.md":
        scenes.detector("yolo.onnx")
        names["frame"] = scenes.scene(540, 1)[0][:, :1920]
        scenes.video("street.mp4", [names["frame"]] * 2)
    for kind, text in blocks(page):
        if kind == "python":
            try:
                exec(text, names)
            except trtsmith.UnavailableError as error:
                assert not ON_GPU and "needs an NVIDIA GPU" in str(error)
        for words in (
            shlex.split(line)[1:] for line in text.splitlines() if line.startswith("trtsmith ")
        ):
            executes = words[0] in ("run", "verify", "bench") and any(
                word.endswith(".engine") for word in words
            )
            status = 3 if executes and not ON_GPU else 0
            if words == ["doctor"]:
                status = 0 if trtsmith.doctor().healthy else 3
            cli(*words, status=status, gpu=True)
    if page.name == "pytorch.md":
        assert names["result"].passed and names["result"].parts[1].calls.on_engine == 1
    if page.name == "hub.md":
        shown, *_ = re.findall(r"```json\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
        written = json.loads(Path("answers.json").read_text())
        assert list(written[0]) == list(json.loads(shown))
        assert [each["label"] for each in written] == ["POSITIVE", "NEGATIVE"]
    if page.name == "detector.md":
        shown, *_ = re.findall(r"```json\n(.*?)```", page.read_text(), re.DOTALL)
        written = json.loads(Path("boxes.jsonl").read_text().splitlines()[0])
        assert list(written) == list(json.loads(shown)) and written["names"] == ["red"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_options_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / file if file else page).read_text(), re.MULTILINE
        )
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
        ]
    commands = typer.main.get_command(app).commands.values()
    known = {
        name
        for command in commands
        for each in command.params
        for name in (*each.opts, *each.secondary_opts)
    }
    known |= {"--help", "--check", "--plain", "--engines"}
    known |= {"--small", "--model", "--brats", "--sample"}  # Those of the examples and benchmarks.
    ours = re.sub(r"(?m)^\| `--.*?\| ", "| ", text) if page.name == "migrating.md" else text
    assert set(re.findall(r"`(--[\w-]+)", ours)) <= known


_WITH_THE_SAMPLES = """
import json, models, numpy as np, trtsmith
from lowering import lowered, one_node
from PIL import Image

text = "(float[N,3,8,8] x) => (float[N,3] y) { g = GlobalAveragePool(x)  f = Flatten(g)  s = Sum(f, f)  p = Pow(s, two)  y = Sub(p, two) }"
options = dict(decode="tags", labels=["red", "green", "blue"], batch=2, targets="sm86", save_onnx="m.onnx")
built = trtsmith.build(models.save(text, two=2.0), "m.engine", **options)
Image.new("RGB", (8, 8), "yellow").save("a.png")
(answer,) = trtsmith.run("m.onnx", "a.png", draw="drawn.png").answers
softsign = lowered(one_node("Softsign", {"x": models.random(2, 3)})[0]).graph.node
print(json.dumps([answer["tags"], built.repairs[0].name, [*built.rewrites][-1], [n.op_type for n in softsign]]))
"""


def test_a_new_task_is_two_files_and_a_new_pass_is_one():
    package = Path(shutil.copytree(ROOT / "src/trtsmith", "own/trtsmith"))
    for _, text in blocks(ROOT / "docs/extending.md"):
        if named := re.match(r"# (\S+\.py)\n", text):
            (package / named[1]).write_text(text)
    groups = package / "formats/options/groups.py"
    groups.write_text(
        groups.read_text().replace("Decoded = Literal[", 'Decoded = Literal["tags", ')
    )
    paths = os.pathsep.join(map(str, (package.parent.absolute(), ROOT / "tests/support")))
    command = [sys.executable, "-c", _WITH_THE_SAMPLES]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": paths})
    assert json.loads(printed) == [
        ["red", "green"],
        "pairwise-sums",
        "square",
        ["Abs", "Add", "Div"],
    ]
    assert Path("drawn.png").exists()


def test_the_sample_of_an_option_works():
    names = {}
    exec(blocks(ROOT / "docs/extending.md")[-1][1], names)
    assert names["BuilderOptions"](sparse_weights=True).words() == ["--sparse-weights"]
