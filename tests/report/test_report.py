"""The page in a real browser, and the terminal in tight places."""

import itertools
import os
import re
import shutil
from pathlib import Path

import models
import numpy as np
import onnx
import pictured
import pytest

import trtsmith
from trtsmith.report.layers import NodeError, layer_plot, layers_of

HOSTILE = "<img src=x onerror=\"document.title='hacked'\"></td>{{ 7*7 }}输出"
SHAPES = {"x": "1:2:4,3,16:32:48,16:32:48"}


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["headless", "disable-gpu", "disable-background-networking", "disable-component-update"]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield driver


def hostile_model():
    model = onnx.load(models.reflecting())
    model.graph.output[0].name = model.graph.node[-1].output[0] = HOSTILE
    model.graph.node[1].name = model.producer_name = HOSTILE + "x" * 150
    onnx.save(model, "model.onnx")
    return "model.onnx"


def look_at(browser, path):
    """The page's text, once it is known to fit, to load nothing, and to have run nothing."""
    browser.get(Path(path).absolute().as_uri())
    for width in (1280, 360):
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.execute_script("return [...document.images].every(i => i.naturalWidth > 0)")
    assert browser.title.startswith("trtsmith")
    return browser.find_element("tag name", "body").text


def test_the_pages_of_build_and_inspect(browser, cli):
    trtsmith.build(
        hostile_model(),
        "m.engine",
        shapes=SHAPES,
        targets=["sm86"],
        keep_wide="Relu",
        report="r.html",
    )
    text = look_at(browser, "r.html")
    assert text.startswith("Passed, but the engine was not executed")
    for words in (HOSTILE, "Along the layers", "unexplained", "pinned by the user", "Environment"):
        assert words in text
    assert browser.execute_script("return document.images.length") == 3
    cli("inspect", "m.engine", "--report", "r.html")
    assert look_at(browser, "r.html").startswith("The engine does not load here")
    trtsmith.inspect("model.onnx", report="r.html", weight_values=True)
    assert HOSTILE in look_at(browser, "r.html")


def test_the_pages_of_verify_and_bench(browser, cli):
    models.mlp("other.onnx", b1=models.random(32, seed=9))
    cli("verify", models.mlp(), "other.onnx", "--batch=1:2:4", "--report=r.html", status=1)
    text = look_at(browser, "r.html")
    assert text.startswith("Failed") and "First divergence: 'b_node'" in text
    trtsmith.bench("model.onnx", "other.onnx", batch="1:2:4", seconds=0.01, report="r.html")
    assert look_at(browser, "r.html").startswith("Fastest: ")
    assert browser.execute_script("return document.querySelectorAll('circle').length") == 12


def test_boxes_are_drawn_side_by_side(browser, cli):
    np.save("frames.npy", [pictured.photo(90, 160, seed) for seed in range(4)])
    source = pictured.detector(names={0: HOSTILE, 1: "dog", 2: "bird"})
    trtsmith.export(source, "m.onnx", frames="90,160", decode="boxes", data="frames.npy")
    pictured.detector("shy.onnx", bias=-4.0)
    cli("verify", "shy.onnx", "m.onnx", "--data=frames.npy", "--report=r.html", status=1)
    counts = re.findall(
        r"the source: (\d+) box.*\nthe graph: (\d+) box", look_at(browser, "r.html")
    )
    assert len(counts) == 3 and all(int(theirs) < int(ours) for theirs, ours in counts)
    assert re.match(
        r"Failed\nm.onnx: FAILED.* 0 of 4 answers", browser.find_element("tag name", "body").text
    )
    left, right = browser.find_elements("css selector", ".two img")[:2]
    assert left.rect["y"] == right.rect["y"] and left.rect["x"] < right.rect["x"]
    assert left.get_attribute("src") != right.get_attribute("src")


@pytest.mark.parametrize(
    ("weights", "layers"),
    [
        ({"/model.2/m.0/conv/Conv": [], "/model.3/Add": []}, ["model.2.m.0.conv", "model.3"]),
        ({"/layer1/layer1.0/relu/Relu_1": [], "/fc/Gemm": ["net.fc.bias"]}, ["layer1.0.relu", "fc"]),
        ({"Conv_12": ["stem.weight"], "p2o.Conv.3": ["conv2d_7.w_0"], "/Add": ["onnx::Add_5"]}, ["stem", "conv2d_7", ""]),
        ({"/conv/Conv": ["net.model.0.conv.weight"], "/act/Mul": [], "/conv/Conv_1": ["net.model.1.conv.weight"]}, ["model.0.conv", "", "model.1.conv"]),
    ],
)  # fmt: skip
def test_a_layer_is_named_as_in_its_model(weights, layers):
    assert list(layers_of(weights).values()) == layers


def test_the_plot_of_many_nodes_has_few_bars_and_marks_where_the_error_grows():
    def nodes(blocks):
        for block, part in itertools.product(range(blocks), range(30)):
            error = 1e-2 if (block, part) >= (7, 4) else 1e-4 * block
            yield NodeError(f"n{block}_{part}", f"net.{block}.part{part}" * (part < 20), error)

    plot = layer_plot(list(nodes(20)))
    assert [bar.name for bar in plot.bars] == [f"net.{block}" for block in range(20)]
    assert [(bar.name, bar.worst.node) for bar in plot.bars if bar.grows_most] == [
        ("net.7", "n7_4")
    ]
    assert plot.ticks == ["1e-5", "1e-4", "1e-3", "1e-2"]
    assert [plot.bars[n].percent for n in (0, 1, 7)] == pytest.approx([0, 100 / 3, 100])
    assert [bar.name for bar in layer_plot(list(nodes(120))).bars][::39] == [
        "net.0 to net.2",
        "net.117 to net.119",
    ]
    assert layer_plot([NodeError("a", "", 0.0)]) is None


def test_a_report_never_replaces_an_input():
    with pytest.raises(trtsmith.InputError, match="already reads or writes"):
        trtsmith.inspect(models.mlp(), report="model.onnx")


@pytest.mark.gpu
def test_with_a_gpu_a_build_is_timed():
    trtsmith.build(models.reflecting(), "m.engine", shapes=SHAPES, exact_budget=0, report="r.html")
    page = Path("r.html").read_text()
    assert "<h1>Passed</h1>" in page and "Time by layer of m.engine, at batch 4" in page


def test_the_terminal_at_80_columns_and_on_a_windows_code_page(cli):
    environment = {
        "COLUMNS": "80",
        "TTY_COMPATIBLE": "1",
        "NO_COLOR": "1",
        "TERM": "dumb",
        "PYTHONIOENCODING": "cp437",
    }
    built = cli("build", models.residual_cnn(), "-o", "m.engine", "--batch=1:2:4", **environment)
    for done in (
        built,
        cli("inspect", "m.engine", **environment),
        cli("inspect", "model.onnx", **environment),
    ):
        assert 60 < max(map(len, done.stdout.splitlines())) <= 80
        assert done.stdout.isascii()
