"""An exported file is held to what it was verified for, as an engine is."""

from pathlib import Path

import models
import numpy as np
import onnx
import pictured
import pytest
from models import random

import trtsmith
from trtsmith import ExecutionError, InputError

FIXTURE = Path(__file__).parents[1] / "fixtures/verified-1.json"
OUT_OF_RANGE = "axis 1 of input 'x' is 32, but must be 2 to 16"


def exported(operator="Neg", **options):
    source = models.save(f"(float[N,T] x) => (float[N,T] y) {{ y = {operator}(x) }}")
    return trtsmith.export(source, "m.onnx", shapes={"x": "1:2:4,2:8:16"}, **options).path


def test_a_call_beyond_the_range_is_refused_and_a_long_batch_is_split():
    with trtsmith.load(exported()) as model, pytest.raises(InputError, match=OUT_OF_RANGE):
        model(random(1, 32))
    with pytest.raises(InputError, match=OUT_OF_RANGE):
        trtsmith.run("m.onnx", random(1, 32))
    np.testing.assert_array_equal(trtsmith.run("m.onnx", x := random(11, 5)).arrays["y"], -x)


def test_samples_that_affect_each_other_are_not_split():
    with pytest.raises(InputError, match="not known to be independent"):
        trtsmith.run(exported("Softmax<axis=0>"), random(11, 5))


def test_the_other_commands_take_its_range_and_no_wider_one():
    assert trtsmith.package(exported(), "repository").max_batch_size == 4
    assert trtsmith.verify("model.onnx", "m.onnx").candidates[0].verification.batch_sizes[-1] == 4
    assert trtsmith.export("m.onnx", "again.onnx", batch=2).profiles[0]["x"] == ((2, 2, 2), (2, 8, 16))  # fmt: skip
    with pytest.raises(InputError, match="must be 1 to 4"):
        trtsmith.package("m.onnx", "repository", batch="1:2:8")
    with pytest.raises(InputError, match="verified for input 'x' at 1:2:4,2:8:16, not 1,32"):
        trtsmith.export("m.onnx", "wider.onnx", shapes={"x": "1,32"})


def test_format_1_opens_and_must_fit_the_graph():
    source = models.save("(float[N,T] x) => (float[N,T] y) { y = Neg(x) }")
    pictured.with_metadata(source, **{"trtsmith.verified": FIXTURE.read_text()})
    assert trtsmith.load(source).profiles == ({"x": ((1, 2, 4), (2, 8, 16))},)
    model = onnx.load(source)
    model.graph.input[0].name = model.graph.node[0].input[0] = "renamed"
    onnx.save(model, source)
    with pytest.raises(InputError, match="inputs were changed after it was exported"):
        trtsmith.load(source)
    assert trtsmith.load(trtsmith.export(source, "m.onnx", shapes={"renamed": "2,3"}).path).profiles


def test_run_names_the_real_mix(cli):
    source = models.mlp()
    trtsmith.export(source, "m.onnx", batch=2, precision="fp16", keep_wide="y_node")
    np.save("x.npy", random(2, 16))
    assert "Ran in mixed precision, 51.5% fp16" in cli("run", "m.onnx", "--data=x.npy", "-o", "o.npz").stdout  # fmt: skip


def test_an_overflow_names_its_sample_and_keeps_those_before_it():
    x = random(7, 4)
    x[5] = 100
    np.save("x.npy", x)
    with pytest.raises(ExecutionError, match=r"'y' holds NaN or infinity for sample 5 of 'x.npy'"):
        trtsmith.run(exported("Exp"), "x.npy", "o.npz")
    np.testing.assert_allclose(np.load("o.partial.npz")["y"], np.exp(x[:5]), 1e-5)
    assert np.isinf(trtsmith.run("m.onnx", x, allow_nan=True).arrays["y"][5]).all()
    x[2, 1] = np.nan
    with pytest.raises(InputError, match=r"sample 2, as input 'x' does. Mend the data"):
        list(trtsmith.stream("m.onnx", x))


def test_what_the_source_gives_too_is_no_fault():
    x = np.float32([[1, 0, 2], [-1, 3, 4]])
    assert np.isnan(trtsmith.run(exported("Log", data=x), x).arrays["y"][1, 0])
    assert trtsmith.run("model.onnx", x[:1]).arrays["y"][0, 1] == -np.inf
