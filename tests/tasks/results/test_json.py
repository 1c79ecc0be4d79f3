"""`run -o X.json`, `stream`, and what a damaged file leaves."""

import json
import logging
import os
import threading
import warnings
from pathlib import Path

import models
import nibabel
import numpy as np
import pytest
from PIL import Image

import trtsmith
from trtsmith import InputError
from trtsmith.tasks.data import pictures


def brightest(batch="N"):
    return models.save(
        f"(uint8[{batch},H,W,1] x) => (uint8[{batch}] y) {{ y = ReduceMax<axes=[1,2,3], keepdims=0>(x) }}"
    )


def photos(count=6):
    Path("in").mkdir()
    for index in range(count):
        Image.new("L", (4, 4 + index // 3), index).save(f"in/{index}.png")
    return [{"file": f"{index}.png", "y": index} for index in range(count)]


@pytest.mark.parametrize("batch", ["N", 1, 2])
def test_json_lines_and_the_stream_hold_the_same(batch):
    expected, source = photos(), brightest(batch)
    result = trtsmith.run(source, "in", "out.json", independent=True)
    assert json.loads(Path("out.json").read_text()) == result.answers == expected
    assert trtsmith.run(source, "in", "out.JSONL", independent=True).answers == expected
    assert list(map(json.loads, Path("out.JSONL").read_text().splitlines())) == expected
    with trtsmith.load(source) as model:
        assert list(trtsmith.stream(model, "in", independent=True)) == expected
        assert model(np.ones((2 if batch == 2 else 1, 1, 1, 1), np.uint8))["y"][0] == 1
    with pytest.raises(InputError, match="saved as JSON"):
        _ = result.arrays


def test_each_row_of_an_array_gets_its_own_lists():
    source = models.save(
        """(float[N,2] x) => (float[N,2] sample, float[2,N,2] state) {
            sample = Log(x)  a = Unsqueeze(x, zero)  state = Concat<axis=0>(a, a) }""",
        zero=[0],
    )
    np.save(name := os.fsdecode(b"\xe9.npy"), x := np.float32([[1, 0], [1, 1], [-1, 1]]))
    logs = [[0, None], [0, 0], [None, 0]]
    assert trtsmith.run(source, name, "out.json", allow_nan=True).answers == [
        {"file": name, "sample": n, "output_sample": logs[n], "state": [x[n].tolist()] * 2}
        for n in range(3)
    ]
    answers = trtsmith.stream(source, iter([x, x]), allow_nan=True)
    assert [each["sample"] for each in answers] == list(range(6))


def test_an_output_of_varying_length_keeps_its_rank():
    source = models.save(
        "(float[1,3] x) => (float[K] y) { f = Squeeze(x)  c = Greater(f, zero)  y = Compress<axis=0>(f, c) }",
        zero=0.0,
    )
    answers = trtsmith.run(source, np.float32([[1, 0, 0], [2, 3, 0]]), "out.json").answers
    assert [each["y"] for each in answers] == [[1], [2, 3]]


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".npz"])
def test_a_damaged_file_is_named_and_the_results_before_it_are_kept(suffix):
    expected, target = photos(), Path(f"out{suffix}")
    Path("in/4.png").write_bytes(Path("in/4.png").read_bytes()[:40])
    target.write_text("earlier")
    for kept in (f"out.partial{suffix}", f"out.partial-2{suffix}"):
        with pytest.raises(InputError, match=rf"4\.png' is not.*--skip-damaged.*\(4\).*'{kept}'"):
            trtsmith.run(brightest(2), "in", target, independent=True)
    assert target.read_text() == "earlier"
    assert not list(Path().glob(".trtsmith*"))
    if suffix == ".npz":
        assert np.load(kept)["y"].tolist() == [0, 1, 2, 3]
    else:
        text = Path(kept).read_text()
        assert (
            json.loads(text if suffix == ".json" else f"[{','.join(text.split())}]") == expected[:4]
        )


def test_the_command_can_go_on_past_damage(cli):
    expected = photos()
    Path("in/1.png").write_text("<html>")
    Path("in/gone.png").symlink_to("nowhere")
    done = cli("run", brightest(), "--data=in", "-o", "out.json", "--skip-damaged", "--json")
    assert (done.json["samples"], sorted(done.json["skipped"])) == (5, ["1.png", "gone.png"])
    assert "1.png' is not an image" in done.stderr
    assert json.loads(Path("out.json").read_text()) == expected[:1] + expected[2:]
    with pytest.raises(InputError, match=r"No file could be read: '1\.png'"):
        trtsmith.run("model.onnx", "in/1.png", "out.json", skip_damaged=True)


@pytest.mark.parametrize("suffix", ["npy", "nii"])
def test_arrays_and_volumes_can_be_skipped_too(suffix):
    Path("in").mkdir()
    for name in "abc":
        if suffix == "npy":
            np.save(f"in/{name}.npy", np.ones((2, 1, 8, 8), np.float32))
        else:
            nibabel.Nifti1Image(np.ones((8, 8, 2)), np.eye(4)).to_filename(f"in/{name}.nii")
    Path(f"in/b.{suffix}").write_bytes(Path(f"in/b.{suffix}").read_bytes()[:-8])
    source = models.save("(float[1,1,8,8] x) => (float[1,1,8,8] y) { y = Neg(x) }")
    result = trtsmith.run(source, "in", skip_damaged=True)
    assert [name[0] for name in (*result.arrays["source_files"], *result.skipped)] == list("aaccb")


def test_ctrl_c_keeps_the_answers_so_far(caplog):
    def camera():
        yield np.ones((1, 2, 2, 1), np.uint8)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trtsmith.run(brightest(), camera(), "out.json")
    assert json.loads(Path("out.partial.json").read_text()) == [{"sample": 0, "y": 1}]
    assert "out.partial.json" in caplog.text and not Path("out.json").exists()


def test_files_are_decoded_ahead_and_side_by_side_and_still_come_in_order(monkeypatch, caplog):
    expected, decode, ended = photos(9), pictures.decode, []

    another = threading.Event()

    def slowly_at_first(file, *rest):
        if file.name == "0.png" and os.cpu_count() > 1:
            assert another.wait(60)
        ended.append(file.name)
        another.set()
        return decode(file, *rest)

    monkeypatch.setattr(pictures, "decode", slowly_at_first)
    caplog.set_level(logging.DEBUG, "trtsmith")
    source, filters = brightest(), list(warnings.filters)
    assert list(trtsmith.stream(source, "in")) == expected
    assert ended[0] != "0.png" or os.cpu_count() == 1
    assert warnings.filters == filters
    bar = [(each.done, each.total) for each in caplog.records if hasattr(each, "total")]
    assert bar == [(done, 9) for done in range(1, 10)]
