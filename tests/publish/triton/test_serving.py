"""Model repositories, against Triton's own schema and its real server on loopback."""

import concurrent.futures
import contextlib
import hashlib
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import models
import numpy as np
import onnx
import pytest
import scenes
import texts
from google.protobuf import text_format

import trtsmith

grpc = pytest.importorskip("tritonclient.grpc")
pytestmark = pytest.mark.older_python


def config(name):
    return text_format.Parse(
        Path("repo", name, "config.pbtxt").read_text(), grpc.model_config_pb2.ModelConfig()
    )


def test_an_engine_of_each_flavour(cli):
    trtsmith.build(models.attention(), "m.engine", shapes={"ids": "1:2:8,4:8:16"}, targets=["sm86"])
    assert (
        cli("package", "m.engine", "--triton", "repo", "--instances", "2", "--json").json["backend"]
        == "python"
    )
    found = config("m")
    assert (
        found.max_batch_size,
        found.instance_group[0].count,
        found.HasField("dynamic_batching"),
    ) == (8, 2, True)
    assert [(t.name, t.data_type, t.dims) for t in found.input] == [
        (n, grpc.model_config_pb2.TYPE_INT64, [-1]) for n in ("ids", "mask")
    ]
    assert [t.dims for t in found.output] == [[-1, 16], [16]]
    assert {"model.py", "model.engine", "model.engine.json"} < set(os.listdir("repo/m/1"))

    # TensorRT proper cannot build here, so its plan is this one under its magic number.
    Path("m.engine").write_bytes(b"ftrt" + Path("m.engine").read_bytes()[4:])
    manifest = json.loads(Path("m.engine.json").read_text())
    manifest["plan"]["sha256"] = hashlib.sha256(Path("m.engine").read_bytes()).hexdigest()
    Path("m.engine.json").write_text(json.dumps(manifest))
    trtsmith.package("m.engine", "repo", name="native")
    assert (config("native").backend, config("native").instance_group[0].profile) == (
        "tensorrt",
        list("023"),  # The exact profile at the optimum would never be chosen.
    )
    assert Path("repo/native/1/model.plan").read_bytes() == Path("m.engine").read_bytes()


def test_names_stay_text_and_mixing_samples_are_not_batched():
    model = models.proto("(float[N,4] x) => (float[N,4] y) { y = Softmax<axis=0>(x) }")
    name = '输出" }\nbackend: "other\\'
    model.graph.output[0].name = model.graph.node[0].output[0] = name
    onnx.save(model, "m.onnx")
    trtsmith.package("m.onnx", "repo", batch="1:2:4")
    found = config("m")
    assert (found.output[0].name, found.backend, found.max_batch_size, found.input[0].dims) == (
        name,
        "python",
        0,
        [-1, 4],
    )
    with pytest.raises(trtsmith.InputError, match="cannot name a folder"):
        trtsmith.package("m.onnx", "repo", name="../out")


def test_a_repository_gains_a_version_and_loses_nothing():
    def add(batch):
        return trtsmith.package(models.mlp(), "repo", batch=batch)

    add("1:2:4")
    file = Path("repo/model/config.pbtxt")
    file.write_text(edited := file.read_text() + "version_policy { all { } }\n")
    assert (add("1:2:4").version, file.read_text()) == (2, edited)
    assert "replaced.pbtxt" in add("1:2:8").notes[-1]
    assert (config("model").max_batch_size, Path("repo/model/3/replaced.pbtxt").read_text()) == (
        8,
        edited,
    )
    assert sorted(os.listdir("repo/model")) == ["1", "2", "3", "config.pbtxt"]


@contextlib.contextmanager
def serving(repository):
    if (spec := importlib.util.find_spec("pytriton")) is None:
        pytest.skip("needs nvidia-pytriton")
    home = Path(spec.origin).with_name("tritonserver")
    shutil.copytree(home / "backends", "backends")
    shutil.copy(
        home / "python_backend_stubs/{}.{}/triton_python_backend_stub".format(*sys.version_info),
        "backends/python",
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    libraries = sysconfig.get_config_var("LIBDIR"), home.parents[1] / "nvidia_pytriton.libs"
    environment = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
    }
    command = [
        home / "bin/tritonserver", f"--model-repository={Path(repository).absolute()}", f"--backend-directory={Path('backends').absolute()}",
        "--allow-http=false", "--allow-metrics=false", "--grpc-address=127.0.0.1", f"--grpc-port={port}", "--exit-timeout-secs=2",
    ]  # fmt: skip
    with open("server.log", "w") as log:
        server = subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log)
    try:
        while "Started GRPCInferenceService" not in (said := Path("server.log").read_text()):
            assert server.poll() is None, [line for line in said.splitlines() if "rror" in line]
            time.sleep(0.2)
        yield grpc.InferenceServerClient(f"127.0.0.1:{port}")
    finally:
        server.terminate()
        server.wait()


def ask(client, name, arrays):
    kinds = {"float32": "FP32", "int64": "INT64", "uint8": "UINT8"}
    inputs = [
        grpc.InferInput(n, a.shape, kinds[a.dtype.name]).set_data_from_numpy(a)
        for n, a in arrays.items()
    ]
    answer = client.infer(name, inputs)
    return {each.name: answer.as_numpy(each.name) for each in answer.get_response().outputs}


@pytest.mark.parametrize(
    "file", ["model.onnx", pytest.param("model.engine", marks=pytest.mark.gpu)]
)
def test_concurrent_requests_to_the_real_server_equal_direct_calls(file):
    models.attention()
    ranges = {"shapes": {"ids": "1:2:8,4:6:16"}}
    if file == "model.engine":
        trtsmith.build("model.onnx", file, precision="fp32", exact_budget=0, **ranges)
    trtsmith.package(
        file, "repo", queue_microseconds=50_000, **({} if "engine" in file else ranges)
    )
    text = "(float[N] x) => (float[N] y) { y = Neg(x) }"
    trtsmith.package(models.save(text, "flat.onnx"), "repo", batch="1:2:4")
    trtsmith.package(models.save("(float x) => (float y) { y = Neg(x) }", "scalar.onnx"), "repo")
    random = np.random.default_rng(0)
    ids = [random.integers(0, 50, (1 + index % 2, 6)) for index in range(32)]
    calls = [{"ids": each, "mask": np.ones_like(each)} for each in ids]
    with (
        serving("repo") as client,
        trtsmith.load(file) as direct,
        concurrent.futures.ThreadPoolExecutor(8) as pool,
    ):
        for call, answer in zip(
            calls, pool.map(lambda call: ask(client, "model", call), calls), strict=True
        ):
            for name, expected in direct(call).items():
                assert models.error(answer[name], expected) < (1e-3 if direct.is_engine else 1e-6)
        counts = client.get_inference_statistics("model").model_stats[0]
        assert counts.execution_count < len(calls)  # Requests were really joined.
        with pytest.raises(Exception, match="ids"):
            ask(
                client,
                "model",
                {"ids": np.ones((1, 0), np.int64), "mask": np.ones((1, 3), np.int64)},
            )
        assert ask(client, "flat", {"x": np.float32([[1], [2]])})["y"].tolist() == [[-1], [-2]]
        assert ask(client, "scalar", {"x": np.float32([3])})["y"].tolist() == [-3]


@pytest.mark.parametrize("file", ["m.onnx", pytest.param("m.engine", marks=pytest.mark.gpu)])
def test_the_real_server_turns_frames_into_boxes(file):
    options, batch = {"frames": "32,64", "decode": "boxes"}, {"batch": "1:2:4"}
    (trtsmith.build if "engine" in file else trtsmith.export)(
        scenes.detector(), file, **options, **batch
    )
    packaged = trtsmith.package(
        file, "repo", queue_microseconds=50_000, **({} if "engine" in file else batch)
    )
    assert packaged.max_batch_size == 4
    made = [scenes.scene(16, index % 4, index % 3) for index in range(12)]
    with serving("repo") as client, concurrent.futures.ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda each: ask(client, "m", {"images": each[0][None]}), made))
    for index, (answer, (_, box)) in enumerate(zip(answers, made, strict=True)):
        assert (answer["count"].item(), answer["labels"][0, 0]) == (1, index % 3)
        np.testing.assert_allclose(answer["boxes"][0, 0], box, atol=0.1)


def test_clients_send_texts_and_get_answers():
    trtsmith.package(texts.counter(), "repo", answers=True)

    def ask(rows):
        items = grpc.InferInput("items", np.shape(rows), "BYTES").set_data_from_numpy(
            np.array(rows, object)
        )
        try:
            found = client.infer("t", [items]).as_numpy("answers")
        except grpc.InferenceServerException as error:
            return str(error)
        return [json.loads(each)["total"] for (each,) in found]

    with serving("repo") as client, concurrent.futures.ThreadPoolExecutor(8) as pool:
        asked = [[[b"\xff"]] if n == 5 else [["b " * n], ["a"]] for n in range(1, 12)]
        found = list(pool.map(ask, asked))
        assert "not text in UTF-8" in found.pop(4) and found == [
            [2 * n, 1] for n in range(1, 12) if n != 5
        ]
        assert ask([["a", "b é"]]) == [3]
    with pytest.raises(trtsmith.InputError, match="Leave out --answers"):
        trtsmith.package(models.mlp(), "repo", answers=True)
