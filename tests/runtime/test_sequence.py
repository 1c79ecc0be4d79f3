"""State between calls, of a model with the metadata that version 1 stores."""

import concurrent.futures
from pathlib import Path

import models
import numpy as np
import onnx
import pytest
import stand_in_tensorrt

import trtsmith
from trtsmith import InputError
from trtsmith.verification.stored import read_samples

STORED = (Path(__file__).parents[1] / "fixtures/state-1.json").read_text()
START, ONES = np.float32([1, 2, 3, 4000]), np.ones((2, 4), np.float32)


def summing(path, gain=1.0):
    """It adds up its rows, beside a total that FP16 could not count on."""
    model = models.proto(
        """(float[N,4] x, float[4] old) => (float[N,4] y, float[4] new) {
            y = Sub(old, x)  sum = ReduceSum<keepdims=0>(x, rows)  kept = Mul(old, gain)  new = Add(kept, sum)
        }""",
        rows=[0],
        gain=gain,
    )
    names = {"old": "state.total", "new": "state.total_output"}
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    for side in (side for node in model.graph.node for side in (node.input, node.output)):
        side[:] = [names.get(name, name) for name in side]
    model.metadata_props.add(key="trtsmith.state", value=STORED)
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    source = summing(folder / "m.onnx")
    return stand_in_tensorrt.build(source, folder / "m.engine", batch="1:2:4", precision="fp32")


def check_two_sequences(model, send=lambda x: x, fetch=lambda y: y):
    one, other = model.sequence(), model.sequence()
    for step in range(8):
        outputs = one({"x": send(ONES)})
        assert list(outputs) == ["y"]
        np.testing.assert_array_equal(fetch(outputs["y"])[0], START + 2 * step - 1)
        np.testing.assert_array_equal(fetch(other(send(-ONES[:1]))["y"])[0], START - step + 1)
    with pytest.raises(InputError, match="out of range"):
        one(send(np.ones((5, 4), np.float32)))
    np.testing.assert_array_equal((saved := one.state)["state.total"], START + 16)
    np.testing.assert_array_equal(other({"x": ONES} | saved)["y"][0], START + 15)
    one.reset()
    np.testing.assert_array_equal(fetch(one(send(ONES))["y"])[0], START - 1)


def test_a_file_keeps_each_sequence_apart(built):
    check_two_sequences(trtsmith.load(built.path.with_name("given.onnx")))


def test_an_engine_keeps_it_on_the_gpu(built, driver):
    with trtsmith.load(built.path) as engine:
        check_two_sequences(engine)
        (sequence := engine.sequence())(ONES)
        for copy in ("cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync"):  # Only `x` and `y` may cross.
            driver.fail(copy, after=3)
        driver.fail("cuMemAlloc", after=1)
        assert [sequence(ONES)["y"][0, 0] for _ in range(3)] == [2, 4, 6]
    with pytest.raises(InputError, match="closed"):
        sequence(ONES)


def test_an_engine_keeps_it_beside_gpu_arrays(built, library):
    with trtsmith.load(built.path) as engine:
        check_two_sequences(engine, lambda x: library.send({"x": x})["x"], lambda y: y.get())


@pytest.mark.gpu
def test_a_real_engine_keeps_it(built):
    with trtsmith.load(built.path) as engine:
        check_two_sequences(engine)


@pytest.mark.gpu
@pytest.mark.frameworks
def test_a_real_engine_follows_a_streaming_module():
    torch = pytest.importorskip("torch")

    class Streaming(torch.nn.Conv1d):
        def forward(self, x):
            both = torch.cat([self.tail, x], 2)
            self.tail.copy_(both[:, :, -2:])
            return super().forward(both)

    (net := Streaming(4, 4, 3)).register_buffer("tail", torch.ones(1, 4, 2))
    result = trtsmith.build(net, "m.engine", shapes={"x": "1,4,8"})
    assert result.verification.engine_executed
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with trtsmith.load("m.engine") as engine, torch.no_grad():
        module = engine.as_module()
        for x in torch.tensor(models.random(12, 1, 4, 8)):
            assert models.error(module(x.to(device)).cpu().numpy(), net(x).numpy()) < 1e-2


def test_it_is_never_frozen_or_shared(built):
    model = trtsmith.load(path := built.path.with_name("given.onnx"))
    for job in (
        lambda: model(ONES),
        lambda: next(model.map([ONES])),
        lambda: model.predict([np.zeros((4, 4, 3), np.uint8)]),
        lambda: trtsmith.run(path, ONES),
        lambda: trtsmith.package(path, triton="repository", answers=True),
    ):
        with pytest.raises(
            InputError, match=r"keeps state between calls.*'state\.total'.*sequence"
        ):
            job()
    own, shared = model.sequence(), model.sequence(any_thread=True)
    own(ONES), shared(ONES)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert "another thread" in str(thread.submit(own, ONES).exception())
        assert thread.submit(shared, ONES).result()["y"][0, 0] == 2


def test_fp16_leaves_the_state_exact():
    trtsmith.export(summing("m.onnx"), "h.onnx", batch="1:2:4", precision="fp16", fp16_io=True)
    (sequence := trtsmith.load("h.onnx").sequence())(ONES[:1])
    np.testing.assert_array_equal(sequence.state["state.total"], START + 1)


def test_an_error_that_adds_up_is_found():
    found = trtsmith.verify(summing("m.onnx"), summing("leaky.onnx", 0.998), batch="1:2:4", tolerance=0.01)  # fmt: skip
    verification = found.candidates[0].verification
    assert "with the state fed back" in verification.first_miss()
    assert all(case.passed for case in verification.cases if case.label != "in a sequence")


def test_the_stored_samples_hold_a_sequence(built):
    stored = read_samples(built.samples_path, built.profiles).reference
    leaky = trtsmith.load(summing("leaky.onnx", 0.998))
    assert [case.label for case in stored.check(leaky, 0.01).cases if not case.passed] == ["in a sequence"]  # fmt: skip
