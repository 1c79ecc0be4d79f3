"""Paddle's saved programs: reading them, running them, and converting them with paddle2onnx."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

from trtsmith.frontends.frameworks.adapter import Arrays, Declared, Parameters, require
from trtsmith.frontends.frameworks.fingerprints import Step, fingerprints

OPSET = 17
_FEEDS = ("1.data", "1.feed")
_TYPES = {"f": "float", "i": "int", "ui": "uint", "bf": "bfloat", "bool": "bool"}


@contextlib.contextmanager
def _as_json(program: str, weights: str) -> Iterator[tuple[dict[str, Any], str, Path]]:
    """Yield the program in Paddle 3's form, the file of its weights, and a scratch folder."""
    with tempfile.TemporaryDirectory("-trtsmith") as name:
        folder = Path(name)
        if not program.lower().endswith(".json"):
            program, weights = _translate(program, weights, folder)
        yield json.loads(Path(program).read_bytes()), weights, folder


def _translate(program: str, weights: str, folder: Path) -> tuple[str, str]:
    paddle, converter = require("paddle"), require("paddle2onnx")
    content = Path(weights).read_bytes() if os.path.exists(weights) else None
    with paddle.pir_utils.OldIrGuard():
        old = paddle.static.deserialize_program(Path(program).read_bytes())
        if content is not None:
            executor = paddle.static.Executor(paddle.CPUPlace())
            paddle.static.deserialize_persistables(old, content, executor)
    new = paddle.pir.translate_to_pir(old.desc)
    converter.load_parameter(new)
    converter.save_program(new, str(folder / "translated"))
    return str(folder / "translated.json"), str(folder / "translated.pdiparams")


def _operations(document: dict[str, Any]) -> list[dict[str, Any]]:
    return document["program"]["regions"][0]["blocks"][0]["ops"]


def _attribute(operation: dict[str, Any], name: str) -> Any:
    return next((each["AT"]["D"] for each in operation["A"] if each["N"] == name), None)


def parameters(program: str, weights: str) -> Parameters:
    with _as_json(program, weights) as (document, _, _):
        feeds = [op for op in _operations(document) if op["#"] in _FEEDS]
    declared = []
    for feed in sorted(feeds, key=lambda op: _attribute(op, "col") or 0):
        element, shape = feed["O"][0]["TT"]["D"][:2]
        code = element["#"].removeprefix("0.t_")
        family = code.rstrip("0123456789")
        dtype = _TYPES[family] + code.removeprefix(family)
        axes = tuple(None if size < 0 else size for size in shape)
        declared.append(Declared(_attribute(feed, "name"), dtype, axes))
    return Parameters(tuple(declared))


def predictor(program: str, weights: str, fast: bool = False, gpu: int | None = None) -> Any:
    """Open the program. Unless `fast`, each operation runs as it was saved."""
    inference = require("paddle.inference")
    config = inference.Config()
    config.set_prog_file(program)
    if os.path.exists(weights):
        config.set_params_file(weights)
    config.disable_glog_info()
    config.switch_ir_optim(fast)
    config.set_cpu_math_library_num_threads(os.cpu_count() or 1)
    if not fast:
        config.disable_mkldnn()
    if gpu is not None:
        config.enable_use_gpu(256, gpu)
    return inference.create_predictor(config)


def predict(model: Any, arrays: Arrays) -> Any:
    paddle = require("paddle")
    tensors = [paddle.to_tensor(arrays[name], place="cpu") for name in model.get_input_names()]
    return dict(zip(model.get_output_names(), (t.numpy() for t in model.run(tensors)), strict=True))


def steps(program: str, weights: str, arrays: Arrays) -> list[Step]:
    """Run a copy of the program that also fetches each operation's first result."""
    with _as_json(program, weights) as (document, weights, folder):
        operations = _operations(document)
        fetches = [op for op in operations if op["#"] == "1.fetch"]
        watched = [
            op
            for op in operations
            if op["#"] not in ("p", "1.fetch")
            and (op["I"] or op["#"] in _FEEDS)
            and any(out["TT"].get("D", [{}])[0].get("#") == "0.t_f32" for out in op["O"][:1])
        ]
        operations[:] = [op for op in operations if op["#"] != "1.fetch"]
        for column, op in enumerate(watched):
            fetch, result = deepcopy(fetches[0]), op["O"][0]
            for attribute in fetch["A"]:
                new = {"name": f"watched_{result['%']}", "col": column}.get(attribute["N"])
                attribute["AT"]["D"] = attribute["AT"]["D"] if new is None else new
            fetch["I"], fetch["O"] = [{"%": result["%"]}], [result | {"%": 10**8 + column}]
            operations.append(fetch)
        (copy := folder / "watched.json").write_text(json.dumps(document))
        seen = predict(predictor(str(copy), weights), arrays)
    prints = {int(name.rpartition("_")[2]): fingerprints([array]) for name, array in seen.items()}
    return [
        Step(
            f"{_attribute(op, 'struct_name') or ''}{op['#'].partition('.')[2]}.{op['O'][0]['%']}",
            op["#"].partition(".")[2],
            [each for operand in op["I"] for each in prints.get(operand["%"], [])],
            prints[op["O"][0]["%"]],
        )
        for op in watched
        if op["I"]
    ]


def convert(program: str, weights: str, opset: int | None, path: str) -> None:
    converter = require("paddle2onnx")
    with _as_json(program, weights) as (document, weights, folder):
        _narrow_attributes(document)
        (copy := folder / "program.json").write_text(json.dumps(document))
        converter.export(
            str(copy),
            weights,
            path,
            opset_version=opset or OPSET,
            auto_upgrade_opset=opset is None,
            external_file=f"{path}.data",
            optimize_tool=None,  # Any other runs `pip install`.
        )


def _narrow_attributes(part: Any) -> None:
    # paddle2onnx reads a float64 attribute as 0, or aborts. Only constants' values are safe.
    if isinstance(part, dict):
        if part.get("#") == "0.a_f64":
            part["#"] = "0.a_f32"
        elif part.get("#") not in ("1.full", "1.assign_value", "1.assign_value_"):
            _narrow_attributes(list(part.values()))
    elif isinstance(part, list):
        for item in part:
            _narrow_attributes(item)
