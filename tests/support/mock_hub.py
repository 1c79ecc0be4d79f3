"""A hub on this machine, which serves folders as repositories, and a tiny model to put on it."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import models

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "very", "film"]


def classifier(folder):
    """Save an ONNX model that counts "good" for POSITIVE and "bad" for NEGATIVE."""
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    table = models.random(len(WORDS), 2) / 20 + [
        [w in ("bad", "[PAD]"), w == "good"] for w in WORDS
    ]
    models.save(
        """(int64[N,L] input_ids, int64[N,L] attention_mask) => (float[N,2] logits) {
            last = Constant<value = int64[1] {2}>()  along = Constant<value = int64[1] {1}>()
            votes = Gather(table, input_ids)  real = Cast<to = 1>(attention_mask)
            weights = Unsqueeze(real, last)  kept = Mul(votes, weights)
            logits = ReduceSum<keepdims = 0>(kept, along) }""",
        folder / "model.onnx",
        table=table.astype("float32"),
    )
    config = {
        "model_type": "distilbert",
        "architectures": ["DistilBertForSequenceClassification"],
        "id2label": {0: "NEGATIVE", 1: "POSITIVE"},
        "max_position_embeddings": 40,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    return folder


class Hub(ThreadingHTTPServer):
    """Serves `root/ORG/NAME`. Its one commit is a hash of its files, and `gated/*` are gated."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.fetched = Path(root).absolute(), []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def files(self, repository):
        folder = self.root / repository
        found = sorted(file for file in folder.rglob("*") if file.is_file())
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}

    def commit(self, repository):
        return hashlib.sha1(repr(self.files(repository)).encode()).hexdigest()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        org, name, *rest = path.removeprefix("/api/models").strip("/").split("/", 4)
        verb, revision, file = [*rest, *["revision", "main", ""][len(rest) :]]
        files, commit = hub.files(repository := f"{org}/{name}"), hub.commit(repository)
        if not files:
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        if revision not in ("main", commit):
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        if verb == "revision":
            about = {"id": repository, "sha": commit, "siblings": [{"rfilename": f} for f in files]}
            return self._answer(200, {}, json.dumps(about).encode())
        hashes = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if verb == "tree":
            listed = [dict(type="file", path=f, size=len(files[f]), oid=hashes[f]) for f in files]
            return self._answer(200, {}, json.dumps(listed).encode())
        if org == "gated":
            return self._answer(401, {"X-Error-Code": "GatedRepo"})
        hub.fetched.append(file)
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": hashes[file]}, files[file])

    do_HEAD = do_GET

    def _answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(monkeypatch):
    """Point this process and its children at a new hub, with an empty cache."""
    from huggingface_hub import constants, hf_api

    hub, home = Hub("hub"), Path("hf-home").absolute()
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HOME", str(home))
    monkeypatch.setenv("HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    try:
        yield hub
    finally:
        hub.stop()
