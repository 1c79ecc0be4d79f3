"""A real server on loopback, with real clients."""

import base64
import contextlib
import http.client
import io
import json
import os
import re
import signal
import subprocess
import sys
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import models
import numpy as np
import pictured
import pytest
import texts
from PIL import Image

import trtsmith

pytest.importorskip("uvicorn")


class Server:
    def __init__(self, process, port):
        self.process, self.port = process, port

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def ask(self, body=None, path="/predict", **headers):
        body = json.dumps(body) if isinstance(body, dict) else body
        with contextlib.closing(self.connect()) as connection:
            connection.request("GET" if body is None else "POST", path, body, {k.replace("_", "-"): v for k, v in headers.items()})  # fmt: skip
            response = connection.getresponse()
            content = response.read()
        return response.status, content.decode() if path == "/metrics" else json.loads(content)

    def unfinished(self, body):
        """Send all of a request but its last byte, and wait until the server has it."""
        (connection := self.connect()).putrequest("POST", "/predict")
        connection.putheader("Content-Length", len(body))
        connection.endheaders(body[:-1])
        while "trtsmith_open_requests 1" not in self.ask(path="/metrics")[1]:
            time.sleep(0.01)
        return connection

    def openai(self, key="none"):
        url = f"http://127.0.0.1:{self.port}/v1"
        return pytest.importorskip("openai").OpenAI(base_url=url, api_key=key, max_retries=0)


@contextlib.contextmanager
def serving(model, *options, **environment):
    command = sys.executable, "-m", "trtsmith", "serve", str(model), "--port", "0", *options
    with open("log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment) as process:  # fmt: skip
        try:
            while not (found := re.search(r"http://127\.0\.0\.1:(\d+)", Path("log").read_text())):
                assert process.poll() is None, Path("log").read_text()
                time.sleep(0.05)
            yield Server(process, int(found[1]))
        finally:
            process.kill()
    assert "Traceback" not in Path("log").read_text()


def png(pixels):
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_under_load_with_bad_requests_no_answer_is_lost_or_swapped(on_gpu):
    job, name = (trtsmith.build, "m.engine") if on_gpu else (trtsmith.export, "m.onnx")
    job(pictured.classifier(), name, batch="1:4:16", decode="classes", precision="fp32")
    files = [png(pictured.photo(20, 30, seed)) for seed in range(40)]
    with trtsmith.load(name) as model:
        expected = [each["scores"] for each in model.predict(files)]
    assert len({round(scores[1], 3) for scores in expected}) > 20
    bad = [
        b"",
        files[0][:60],
        b"{",
        {"inputs": ["model.onnx"]},
        {"inputs": [7]},
        {"inputs": [], "fit": "crop"},
    ]

    def is_right(number):
        if number % 5 == 4:
            status, found = server.ask(bad[number % len(bad)])
            return status == 400 and found["error"]["message"]
        file = files[number % 40]
        body = {"inputs": [base64.b64encode(file).decode()]} if number % 2 else file
        return server.ask(body)[1]["answers"][0]["scores"] == pytest.approx(
            expected[number % 40], abs=1e-3
        )

    with serving(name) as server, ThreadPoolExecutor(24) as pool:
        assert all(pool.map(is_right, range(600)))
        assert 'trtsmith_requests_total{status="400"} 120' in server.ask(path="/metrics")[1]


def test_limits_and_the_end():
    with serving(texts.counter(), "--max-queue", "1", "--max-request", "1K") as server:
        found = server.ask({"inputs": ["a b", ["a", "b b"], {"id": 7, "text": "t.onnx"}]})[1][
            "answers"
        ]
        assert [each["total"] for each in found] == [3, 5, 0] and found[2]["id"] == 7
        assert server.ask(b"b b", Content_Type="text/plain")[1]["answers"][0]["total"] == 4
        assert (
            server.ask({"inputs": ["a" * 2000]})[0] == server.ask(iter([b" " * 600] * 3))[0] == 413
        )
        assert server.ask({"inputs": ["a"]}, Host="example.com")[0] == 403
        assert server.ask({"input": "a"}, "/v1/embeddings")[0] == 404
        slow = server.unfinished(body := b'{"inputs": ["b"]}')
        assert (server.ask(body)[0], server.ask(path="/health")[0]) == (503, 200)
        server.process.send_signal(signal.SIGTERM)
        time.sleep(0.5)
        slow.send(body[-1:])
        assert json.load(slow.getresponse())["answers"][0]["total"] == 2
        assert server.process.wait(30) == 0


def test_openais_client_gets_embeddings_with_the_key():
    stored = trtsmith.load(texts.counter(task="embedding"))._metadata
    text = """(int64[N,L] input_ids, int64[N,L] attention_mask) => (float[N,3] y) {
        rows = Gather(table, input_ids)  y = ReduceSum <keepdims = 0> (rows, axis) }"""
    source = pictured.with_metadata(
        models.save(text, table=np.diag([0, 1.0, 1]), axis=[1]), **stored
    )
    with serving(source, TRTSMITH_API_KEY="sesame") as server:
        for form in ({}, {"encoding_format": "float"}):
            found = server.openai("sesame").embeddings.create(
                input=["a b b", "a"], model="m", **form
            )
            assert [each.embedding for each in found.data] == [[0, 1, 2], [0, 1, 0]]
        assert found.usage.total_tokens == 4
        openai = pytest.importorskip("openai")
        with pytest.raises(openai.AuthenticationError):
            server.openai("other").embeddings.create(input="a", model="m")
        with pytest.raises(openai.BadRequestError, match="3 dimensions"):
            server.openai("sesame").embeddings.create(input="a", model="m", dimensions=2)
        assert (server.ask(path="/health")[0], server.ask(path="/metrics")[0]) == (200, 401)


def test_openais_client_gets_a_transcript():
    stored = trtsmith.load(texts.listener(task="transcript", labels=["", "h", "i"]))._metadata
    text = "(float[1,T] input_values) => (float[1,3,3] logits) { logits = Identity(steps) }"
    source = pictured.with_metadata(models.save(text, steps=np.eye(3)[None]), **stored)
    with wave.open("a.wav", "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(8000))
    with serving(source) as server:
        create = server.openai().audio.transcriptions.create
        assert create(file=Path("a.wav"), model="m").text == "hi"
        assert create(file=Path("a.wav"), model="m", response_format="text") == "hi"
        with pytest.raises(
            pytest.importorskip("openai").BadRequestError, match="'language' would have no"
        ):
            create(file=Path("a.wav"), model="m", language="de")


def test_what_cannot_be_served_is_refused_at_once(monkeypatch):
    with pytest.raises(trtsmith.InputError, match="trtsmith package"):
        trtsmith.serve(pictured.passing_on("N,3"), port=0)
    with pytest.raises(trtsmith.InputError, match="another --host or --port"):
        trtsmith.serve("model.onnx", port=70000)
    monkeypatch.setenv("TRTSMITH_API_KEY", "")
    with pytest.raises(trtsmith.InputError, match="would let anybody in"):
        trtsmith.serve("model.onnx", port=0)
