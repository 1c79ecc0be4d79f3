"""Lists what a program can rely on: names, flags, JSON keys and the attributes of results.

To pin a release, run this in an empty folder with that release installed:
`python surface.py > tests/fixtures/COMMIT/surface.txt`. Then delete the lines whose names its user
docs do not show.
"""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import typer.main

import trtsmith
from trtsmith.cli import app

MODEL = """<ir_version: 10, opset_import: ["" : 17]>
g (float[N,3,16,16] x) => (double[N,8,16,16] y) { c = Conv(x, w)  r = %s(c)  y = Cast<to=11>(r) }"""
CALLS = {
    "build": "m.onnx -o m.engine --batch 1:2:4 --precision auto --keep-wide Relu --target sm86",
    "export": "m.onnx -o out.onnx --batch 2 --precision fp16 --keep-wide Relu",
    "run": "m.onnx --data x.npy -o out.npz",
    "verify": "m.onnx other.onnx --batch 2",
    "bench": "m.onnx --batch 2 --seconds 0.01",
    "inspect onnx": "blocked.onnx --batch 2 --nodes --weight-values",
    "inspect engine": "m.engine",
    "package": "m.engine --triton repository",
    "doctor": "",
    "export miss": "m.onnx -o out.onnx --batch 2 --precision fp16 --tolerance 1e-9",
}
# Their keys are the names of inputs, operators and the like.
NAMED_BY_THE_MODEL = (
    ".shapes",
    "profiles[]",
    ".operators",
    ".opsets",
    ".rewrites",
    ".attributes",
    ".relative_paths",
)


def write_inputs():
    weight = np.random.default_rng(0).standard_normal((8, 3, 1, 1)).astype(np.float32)
    for name, operator in (("m", "Relu"), ("other", "Abs"), ("blocked", "Hardmax")):
        text = MODEL % operator
        model = onnx.parser.parse_model(text.replace("Hardmax(c)", "Det(c)"))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
        onnx.save(model, f"{name}.onnx")
    np.save("x.npy", np.ones((2, 3, 16, 16), np.float32))


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        for place, each in enumerate(p for p in command.params if p.param_type_name == "argument"):
            yield f"argument {name} {place} {'many' if each.nargs < 0 else 'one'}"
        for each in (p for p in command.params if p.param_type_name == "option"):
            form = "switch" if each.is_flag else "repeated" if each.multiple else "single"
            need = "required" if each.required else "optional"
            for flag in each.opts + each.secondary_opts:  # What repeats may also be given once.
                yield from (
                    f"flag {name} {flag} {f} {need}"
                    for f in {form, form.replace("repeated", "single")}
                )


def keys(document, route):
    if isinstance(document, list):
        for item in document:
            yield from keys(item, f"{route}[]")
    elif isinstance(document, dict) and not route.endswith(NAMED_BY_THE_MODEL):
        for key, item in document.items():
            yield f"{route}.{key}"
            yield from keys(item, f"{route}.{key}")


def documents():
    for name, words in CALLS.items():
        command = [sys.executable, "-m", "trtsmith", name.split()[0], *words.split(), "--json"]
        document = json.loads(subprocess.run(command, capture_output=True).stdout)
        if name == "doctor":  # The rest varies with the machine.
            document = dict.fromkeys(document) | {"trial": document["trial"]}
        yield from keys(document, f"json {name}: ")
    yield from keys(json.loads(Path("m.engine.json").read_text()), "manifest: ")


def attributes(value, route):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        for item in value:
            yield from attributes(item, f"{route}[]")
    elif type(value).__module__.startswith("trtsmith"):
        for name in dir(value):
            if not name.startswith("_") and name not in dir(()) + dir(Exception):
                yield f"{route}.{name}"
                if dataclasses.is_dataclass(value):
                    yield from attributes(getattr(value, name), f"{route}.{name}")


def results():
    options = {"batch": "1:2:4", "keep_wide": "Relu"}
    diagnosis = trtsmith.doctor()
    found = {
        "build": trtsmith.build(
            "m.onnx", "m.engine", precision="auto", targets=["sm86"], **options
        ),
        "export": trtsmith.export("m.onnx", "out.onnx", precision="fp16", **options),
        "run": trtsmith.run("m.onnx", "x.npy"),
        "verify": trtsmith.verify("m.onnx", "other.onnx", batch=2),
        "bench": trtsmith.bench("m.onnx", batch=2, seconds=0.01),
        "inspect onnx": trtsmith.inspect("blocked.onnx", batch=2, nodes=True),
        "inspect engine": trtsmith.inspect("m.engine"),
        "package": trtsmith.package("m.engine", "repository"),
        "doctor": dataclasses.replace(diagnosis, problems=()),
        "load": trtsmith.load("m.onnx"),
    }
    for name, result in found.items():
        yield from attributes(result, f"result {name}: ")


def surface():
    write_inputs()
    return {*(f"name {name}" for name in dir(trtsmith)), *flags(), *documents(), *results()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
