"""1080p H.264 to boxes with YOLO11n, whose random weights give scores as if it were trained."""

import itertools
import multiprocessing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import frames
import networks
import numpy as np
import torch

import trtsmith
from whole_jobs import Row, best

COUNT, VIDEOS, BITS_A_SECOND, BATCH = 900, 8, 8_000_000, 8
SIZES = "videos/0.mp4", "longer.mp4"
_peer: list[Any] = []  # Of this process.


def _film(file: Path) -> np.ndarray:
    """Pan over a scene. Return some of the frames as they are decoded."""
    scene = np.hstack(list(frames.camera_frames(2)))
    planes = av.VideoFrame.from_ndarray(scene, "rgb24").reformat(format="nv12").to_ndarray()
    with av.open(file, "w") as container:
        stream = container.add_stream("libx264", 30, options={"preset": "veryfast"})
        stream.height, stream.width, stream.bit_rate = frames.HEIGHT, frames.WIDTH, BITS_A_SECOND
        for left in range(0, 2 * COUNT, 2):
            seen = np.ascontiguousarray(planes[:, left : left + frames.WIDTH])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(seen, "nv12")))
        container.mux(stream.encode(None))
    with av.open(file) as container:
        some = itertools.islice(container.decode(video=0), 0, None, COUNT // BATCH + 1)
        return np.stack([frame.to_ndarray(format="rgb24") for frame in some])


def _repeat(file: Path, longer: Path, times: int) -> None:
    with av.open(longer, "w") as target:
        for turn in range(times):
            with av.open(file) as source:
                own = source.streams.video[0]
                stream = target.streams[0] if turn else target.add_stream_from_template(own)
                for packet in (each for each in source.demux(own) if each.size):
                    packet.pts += turn * own.duration
                    packet.dts += turn * own.duration
                    packet.stream = stream
                    target.mux(packet)


def prepare(folder: Path) -> None:
    torch.set_grad_enabled(False)
    (folder / "videos").mkdir(exist_ok=True)
    some = _film(first := folder / "videos/0.mp4")
    for index in range(1, VIDEOS):
        first.with_stem(str(index)).write_bytes(first.read_bytes())
    _repeat(first, folder / SIZES[1], 10)
    network, _ = frames.detector_for(some)
    torch.save(network.state_dict(), folder / "yolo.pt")
    networks.export(network, {"images": torch.zeros(1, 3, 384, 640)}, folder / "yolo.onnx")
    trtsmith.build(
        folder / "yolo.onnx", folder / "videos.engine", batch=(1, BATCH, BATCH), data=some,
        frames=some.shape[1:3], fit="letterbox", decode="boxes", box_layout="yolov8",
    )  # fmt: skip


def _predicted(file: Path) -> frames.Boxes:
    if not _peer:
        from ultralytics import YOLO

        torch.backends.cudnn.benchmark = True
        (network := networks.yolo11n()).load_state_dict(torch.load(file.parents[1] / "yolo.pt"))
        network.model[-1].export = False
        _peer.append(YOLO("yolo11n.yaml"))
        _peer[0].model = network
    results = _peer[0].predict(file, stream=True, batch=BATCH, quantize=16, verbose=False)
    return [result.boxes.data.float().cpu().numpy() for result in results]


def rows(folder: Path) -> Iterator[Row]:
    files = sorted((folder / "videos").iterdir())
    alone, expected = best(lambda: _predicted(files[0]))
    with multiprocessing.get_context("spawn").Pool(VIDEOS, torch.set_num_threads, (2,)) as pool:
        together, _ = best(lambda: pool.map(_predicted, files, 1), 2)
    with trtsmith.load(folder / "videos.engine") as engine:

        def row(data: Path, decoder: str, floor: float) -> Row:
            runs = 2 if data.is_dir() else 3
            ours, answers = best(lambda: list(trtsmith.stream(engine, data, decoder=decoder)), runs)
            found = [
                np.column_stack([np.reshape(a["boxes"], (-1, 4)), a["scores"], a["labels"]])
                for a in answers
            ]
            share = frames.shared(found, expected * (len(found) // COUNT))
            job = f"{VIDEOS} videos" if data.is_dir() else "One video"
            job += f" of {COUNT} frames to boxes, `--decoder {decoder}`"
            peer = "Ultralytics' `predict`, FP16, batch 8" + ", a process each" * data.is_dir()
            theirs, agreement = together if data.is_dir() else alone, f"{share:.1%} of boxes"
            return Row(
                job, peer, ours, theirs, floor, agreement, share >= frames.LEAST_SHARED["fp16"]
            )

        yield row(files[0], "cpu", 1.5)
        yield row(files[0], "gpu", 3)
        for decoder in ("cpu", "gpu"):
            yield row(files[0].parent, decoder, 1)
