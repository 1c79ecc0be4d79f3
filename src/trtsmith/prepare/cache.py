"""Keeps the slow stages of a build, by their content, so that another build can skip them.

Ranges, types and workarounds from here are only proposals, which are checked like fresh ones. A
graph or an answer of the source is kept only if files decide all that the source computes. Its
answers for the user's data are never kept, as they may show that data.
"""

import functools
import hashlib
import io
import json
import logging
import time
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import onnx
import onnx_ir as ir

import trtsmith
from trtsmith.core.arrays import Arrays, digest_of, is_numpys_own
from trtsmith.core.cache import CacheEntry
from trtsmith.core.files import sha256
from trtsmith.core.records import to_json
from trtsmith.core.shapes import Profile, Shapes
from trtsmith.formats.records import Repair
from trtsmith.frontends.sources.source import Source, SourceGraph
from trtsmith.graph.io import serialise, weight_bytes
from trtsmith.runtime.machine.survey import installed_packages
from trtsmith.runtime.runner import Runner

log = logging.getLogger(__name__)

T = TypeVar("T")

WORTH_KEEPING = 0.1  # Seconds. What is quicker is computed again.
_LARGEST_GRAPH, _LARGEST_ANSWER = 1 << 30, 64 << 20


@functools.cache
def _software() -> str:
    """Hash this package's code, and the versions of what it computes with."""
    code = sha256(sorted(Path(trtsmith.__file__).parent.rglob("*.py")))
    versions = sorted(p for p in installed_packages().items() if "onnx" in p[0] or "numpy" in p)
    return hashlib.sha256(f"{code} {versions}".encode()).hexdigest()


def stage_entry(key: Sequence[Any]) -> CacheEntry:
    return CacheEntry("stages", _software(), to_json(key))


def remembered(
    key: Sequence[Any],
    compute: Callable[[], T],
    write: Callable[[T], bytes | None],
    read: Callable[[bytes], T],
) -> T:
    """Return what is kept under the key, or compute it. `write` gives None for what is not kept."""
    entry = stage_entry(key)
    if (blob := entry.read()) is not None:
        log.debug("The %s comes from the cache", key[0])
        return read(blob)
    start, found = time.monotonic(), compute()
    if time.monotonic() - start >= WORTH_KEEPING and (blob := write(found)) is not None:
        entry.write(blob)
    return found


def remembered_json(key: Sequence[Any], compute: Callable[[], T], kind: Any) -> T:
    return remembered(key, compute, msgspec.json.encode, msgspec.json.Decoder(kind).decode)


def exported(
    source: Source, profiles: Sequence[Profile], exporter: str | None, opset: int | None
) -> SourceGraph:
    if not (exporter and source.is_self_contained):
        return source.export(profiles, exporter)

    def export() -> SourceGraph:
        graph = source.export(profiles, exporter)
        source.require_unchanged()
        return graph

    key = "export", source.identity, source.software, source.inputs, profiles, exporter, opset
    return remembered(key, export, _write_graph, _read_graph)


def _write_graph(graph: SourceGraph) -> bytes | None:
    if weight_bytes(graph.model) > _LARGEST_GRAPH:
        return None
    facts = msgspec.json.encode((graph.repairs, graph.doubtful, graph.structure))
    return facts + b"\n" + serialise(graph.model)


def _read_graph(blob: bytes) -> SourceGraph:
    facts, _, proto = blob.partition(b"\n")
    kind = tuple[tuple[Repair, ...], list[Shapes], dict[str, Any] | None]
    model = ir.from_proto(onnx.ModelProto.FromString(proto))
    return SourceGraph(model, *msgspec.json.decode(facts, type=kind))


class RememberingRunner(Runner):
    """Answers a call as the source did before, if it has had the very same inputs."""

    def __init__(self, source: Source, inner: Runner) -> None:
        self._source, self._inner = source, inner
        self._key = "answer", source.identity, source.software
        self.inputs, self.outputs, self.profiles = inner.inputs, inner.outputs, inner.profiles
        self.precision, self.device = inner.precision, inner.device

    def __call__(self, inputs: Any) -> Arrays:
        def answer() -> tuple[Arrays, str]:
            outputs = self._inner(inputs)
            self._source.require_unchanged()
            return outputs, self._inner.device

        key = *self._key, digest_of([inputs])
        outputs, self.device = remembered(key, answer, _write_answer, _read_answer)
        return outputs

    def close(self) -> None:
        self._inner.close()


def _write_answer(answer: tuple[Arrays, str]) -> bytes | None:
    arrays: Iterable[np.ndarray] = answer[0].values()
    plain = all(is_numpys_own(array.dtype) and not array.dtype.hasobject for array in arrays)
    if not plain or sum(array.nbytes for array in arrays) > _LARGEST_ANSWER:
        return None
    np.savez(stream := io.BytesIO(), *arrays)
    with zipfile.ZipFile(stream, "a") as archive:
        archive.writestr("names", json.dumps([list(answer[0]), answer[1]]))
    return stream.getvalue()


def _read_answer(blob: bytes) -> tuple[Arrays, str]:
    with np.load(io.BytesIO(blob)) as stored:
        names, device = json.loads(stored["names"])
        return {name: stored[f"arr_{index}"] for index, name in enumerate(names)}, device
