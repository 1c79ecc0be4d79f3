import collections
import dataclasses
import inspect
import math
import os
from pathlib import Path

import models
import numpy as np
import pytest
import typer.main
from hypothesis import given
from hypothesis import strategies as st

import trtsmith
from trtsmith.cli import app
from trtsmith.cli.commands import _keywords
from trtsmith.core.records import to_json
from trtsmith.formats.options.commands import BuildSpec
from trtsmith.formats.options.groups import BuilderOptions
from trtsmith.formats.options.recorded import keywords_in

BUILD = typer.main.get_command(app).commands["build"]
SAMPLES = dict(
    shapes=[{"a:0": "1:2:4,3", "b": ""}, {"a:0": [8, 3]}], batch=(1, 2, 4), batches=range(1, 3),
    sizes=["a:0=1/2,3..9+3;b=", (2, 3)],
    fit="crop", bgr=True, mean=[-0.5, 1], std=0.25, modalities=["T1", "flair"], clip="1,99",
    standardise=True, background=0, plugins=__file__, data="/data", weights="/last.pth:ema",
    dtypes={"x": "int64"}, opset=17, python="/bin/python", allow_pickle=True,
    values={"size": "1,2:3:4"}, cut_at="a b", reference="/outputs", allow_random=True,
    max_samples=3, tolerance=0, metrics={"y": "top1"}, precision="int8", keep_wide=["/a/*", "Exp"],
    calibrator="entropy", calibration="/c.npz", uint8_images="x", fp16_io=True, workspace="1.5G",
    optimization_level=0, targets="8.6,sm_89", tensorrt="rtx", refit=True, strip_weights=True,
    bound=7, tf32=False, sparsity=True, aux_streams=0, dla=0, hardware_compatible=True, device=1,
    version_compatible=True, store_samples="data", record_paths=True, pixel_scale=255, ultralytics_header=True, operators={"a::b": "/f.py:g"},
    tune=True, tune_seconds=5, search_seconds=9, search_trials=8, recipe="/m.engine.json", exact_budget=0, calibrate_on_noise=True,
    fp32_sums=True, layer_seconds=3, resample="bicubic", multiple=32, labels="/names.txt", frames="1:2:3,4", decode="boxes",
    decode_outputs="y", box_layout="detr", min_score=0, iou=0.5, max_boxes=9, short_side=8,
    max_candidates=64, max_tokens=9, max_input_tokens=20,
    floor_crop=True, component="encoder", trust_remote_code=True,
    leave_out="attention_mask", past_tokens=4, activation="none",
    columns="a b,c", prompt="query", top_left=True, window=(-175, 250), overlap=0, blend="constant",
)  # fmt: skip
NEEDED = {"precision", "data", "fit"}
OF_BOXES = {"box_layout", "min_score", "iou", "max_boxes", "max_candidates"}
OF_DECODING = {"decode", "decode_outputs", "activation", *OF_BOXES}
AGAINST_STEPS = {"uint8_images", "fp16_io", "reference"}


def through_the_command_line(spec):
    flags = BUILD.make_context("build", ["m.onnx", "-o", "m.engine", *spec.words()]).params
    names = flags.keys() - {"source", "output", "as_json", "debug"}
    return BuildSpec(**_keywords({name: flags[name] for name in names}))


def test_every_recorded_option_has_a_sample():
    recorded = {each.name for each in BuildSpec.declared() if each.recorded and each.kind.typed}
    assert recorded == SAMPLES.keys()


@given(st.sets(st.sampled_from(sorted(SAMPLES))))
def test_words_give_the_same_spec_and_each_option_changes_them(names):
    needed = NEEDED | ({"decode"} if names & OF_DECODING else set())
    names = names - AGAINST_STEPS if names & {"frames", *OF_DECODING} else names
    names = names - {"activation"} if names & OF_BOXES else names
    names = names - {"clip"} if "window" in names else names
    samples = SAMPLES | {"decode": "boxes" if names & OF_BOXES else "classes"}
    spec = BuildSpec(**{name: samples[name] for name in names | needed})
    assert through_the_command_line(spec).words() == spec.words()
    assert BuildSpec(**keywords_in(spec.words())).words() == spec.words()
    assert len(spec.given()) == len(names | needed)
    for name in names - needed:
        assert dataclasses.replace(spec, **{name: None}).words() != spec.words()


def test_the_words_ignore_spelling_and_side_outputs():
    plain = BuildSpec(batch="1:2:4", workspace="1K", data="x.npy")
    other = BuildSpec(
        batch=[1, 2, 4],
        workspace=1024,
        data=Path(os.getcwd(), "x.npy"),
        report="r.html",
        precision="fp16",
    )
    assert plain.words() == other.words()


def test_a_spec_is_frozen_and_shows_in_the_signature_and_the_docstring():
    with pytest.raises(dataclasses.FrozenInstanceError):
        BuildSpec().tune = True
    parameters = inspect.signature(trtsmith.build).parameters
    for each in BuildSpec.declared():
        assert parameters[each.name].default == each.default
        assert f"{each.name}: {each.help[:20]}" in trtsmith.build.__doc__


@pytest.mark.parametrize(
    ("odd", "plain"),
    [
        (dict(optimization_level=np.int64(2), opset=np.int32(17)), dict(optimization_level=2, opset=17)),
        (dict(mean=range(3), std=collections.deque([2, 3])), dict(mean="0,1,2", std="2,3")),
        (dict.fromkeys(["fit", "mean", "clip", "background", "modalities", "shapes"], False), {}),
        (dict(uint8_images="", calibration="", report=False), {}),
        (dict(max_samples=math.inf, tune_seconds=math.inf), dict(max_samples=2**31 - 1, tune_seconds="inf")),
        (dict(dtypes={"a": np.int64, "b": np.dtype("uint8")}), dict(dtypes=["a=int64", "b=uint8"])),
        (dict(values={"a=b": range(-1, 1), "c": np.eye(1)}), dict(values=["a=b=-1,0", "c=1.0"])),
    ],
)  # fmt: skip
def test_keywords_take_the_forms_that_programs_give(odd, plain):
    spec = BuildSpec(**odd)
    assert spec.words() == BuildSpec(**plain).words() == through_the_command_line(spec).words()
    assert to_json(spec.part(BuilderOptions)) == to_json(BuildSpec(**plain).part(BuilderOptions))


@pytest.mark.parametrize("first", [{}, {"a;b": "1,2"}])
def test_every_profile_and_name_survives_the_command_line(first):
    spec = BuildSpec(shapes=[first, {"a;b": "1:2:4,3", "c;d=e": "", "f": 2}, {}])
    assert through_the_command_line(spec).shapes == spec.shapes


def test_a_refusal_lists_the_choices_whatever_was_given():
    with pytest.raises(trtsmith.InputError, match="from 7 to 99"):
        BuildSpec(opset="new")
    with pytest.raises(trtsmith.InputError, match="from resize, crop, letterbox"):
        BuildSpec(fit=1)


@pytest.mark.parametrize(
    "options",
    [
        dict(allow_pickle="false"), dict(trust_remote_code="no"), dict(tf32="0"), dict(cache=2),
        dict(search_seconds=float("nan")), dict(tune_seconds=-1), dict(max_samples=2.5),
        dict(bound=True), dict(optimization_level=True), dict(background="1,2"), dict(report=5),
    ],
    ids=str,
)  # fmt: skip
def test_a_value_of_the_wrong_kind_is_refused(options):
    with pytest.raises(trtsmith.InputError, match=r"takes|Choose from"):
        BuildSpec(**options)


@pytest.mark.parametrize(
    "job",
    [
        lambda: trtsmith.inspect("model.onnx", reference="y.npz"),
        lambda: trtsmith.bench("model.onnx", cut_at="a"),
        lambda: trtsmith.verify("model.onnx", "model.onnx", opset=17),
        lambda: trtsmith.load("model.onnx", device=True),
        lambda: list(trtsmith.load("model.onnx").map([], independent="false")),
    ],
)
def test_a_keyword_is_never_ignored_or_misread(job):
    models.mlp()
    with pytest.raises(trtsmith.InputError, match=r"has no use for|not a device|True or False"):
        job()


@pytest.mark.parametrize("options", [dict(jobs=0), dict(jobs=-1), dict(search_trials=-1)])
def test_a_count_that_is_too_low_is_refused(options):
    with pytest.raises(trtsmith.InputError, match=r"Give [01] or more"):
        BuildSpec(**options)
