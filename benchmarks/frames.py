"""1080p NumPy frames to boxes: trtsmith's one engine, beside Ultralytics around a plain engine.

Usage: python benchmarks/frames.py [--check]

Both get the same YOLO11n and the same frames in ordinary memory, and end with boxes on the host.
The plain engine is in FP16 and has the batch's exact shape, and is also timed with a CUDA graph.
Ultralytics' own predictor prepares its input and decodes its output. Ours is built with and without
--max-candidates. The run fails if they find other boxes, or if the former misses a speed-up.
With --check, no GPU is needed and nothing is timed: the engines are only
built, and their graphs are compared on ONNX Runtime, in FP32 and in emulated FP16.
Needs torch and ultralytics, and for the timing torchvision.
"""

import argparse
import copy
import importlib
import math
import statistics
import sys
import tempfile
import types
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import contenders
import networks
import numpy as np
import plain_pipeline
import torch
from PIL import Image

import trtsmith
from trtsmith.core.timing import time_calls

HEIGHT, WIDTH, SIDE = 1080, 1920, 640
LEAST_SPEEDUPS = {8: 5.0, 1: 3.0}  # By batch.
CANDIDATES, MIN_SCORE, IOU = 100, 0.25, 0.7
PLAIN, BOUNDED = "plain", "ours with --max-candidates 256"
ROOMS = {"ours": None, BOUNDED: 256}
ROUNDS, SECONDS = 5, 0.15
# Two FP16 engines round differently, which decides a few close calls of the threshold and the NMS.
LEAST_SHARED = {"fp32": 1.0, "fp16": 0.95}

Boxes = list[np.ndarray]  # By frame, rows of x1, y1, x2, y2, score and label.
Detect = Callable[[], Boxes]
Network = Callable[[torch.Tensor], torch.Tensor]


def camera_frames(count: int) -> np.ndarray:
    """Make RGB frames with shapes of several sizes."""
    random, frames = np.random.default_rng(0), []
    for _ in range(count):
        grids = (random.integers(0, 256, (9 * n, 16 * n, 3), np.uint8) for n in (1, 4, 16))
        layers = [np.asarray(Image.fromarray(grid).resize((WIDTH, HEIGHT))) for grid in grids]
        frames.append(np.mean(layers, 0, np.float32).astype(np.uint8))
    return np.stack(frames)


def predictor_on(device: str) -> Any:
    """Set Ultralytics' predictor up as for an engine of fixed shape with FP32 inputs."""
    from ultralytics.models.yolo.detect import DetectionPredictor

    predictor = DetectionPredictor(overrides={"conf": MIN_SCORE, "iou": IOU, "task": "detect"})
    names = {label: str(label) for label in range(80)}
    predictor.model = types.SimpleNamespace(fp16=False, format="engine", stride=32, names=names)
    predictor.imgsz, predictor.device = (SIDE, SIDE), torch.device(device)
    predictor.batch = [[""] * max(LEAST_SPEEDUPS)]  # The frames' paths.
    return predictor


def detector_for(frames: np.ndarray) -> tuple[torch.nn.Module, list[int]]:
    """Make YOLO11n with random weights, and count each frame's candidates.

    Its last layers are scaled so that the scores spread as a trained model's do.
    """
    torch.manual_seed(0)
    network, images = networks.yolo11n(), predictor_on("cpu").preprocess(as_opencv(frames))
    lasts, logits = [branch[-1] for branch in network.model[-1].cv3], []
    hooks = [last.register_forward_hook(lambda _, __, y: logits.append(y)) for last in lasts]
    network(images)
    for hook in hooks:
        hook.remove()
    standard = []
    for last, found in zip(lasts, logits, strict=True):
        deviation, mean = torch.std_mean(found, (0, 2, 3))
        last.weight *= (2 / deviation)[:, None, None, None]
        last.bias.copy_((last.bias - mean) * 2 / deviation)
        standard.append((2 * (found - mean[:, None, None]) / deviation[:, None, None]).amax(1))
    best = torch.cat([each.flatten() for each in standard]).topk(CANDIDATES * len(frames) + 1)
    for last in lasts:
        last.bias += math.log(MIN_SCORE / (1 - MIN_SCORE)) - best.values[-2:].mean()
    return network, (network(images)[:, 4:].amax(1) > MIN_SCORE).sum(1).tolist()


def as_opencv(frames: np.ndarray) -> list[np.ndarray]:
    return [np.ascontiguousarray(frame[..., ::-1]) for frame in frames]


def theirs(network: Network, frames: np.ndarray, device: str) -> Detect:
    predictor, given = predictor_on(device), as_opencv(frames)

    def detect() -> Boxes:
        images = predictor.preprocess(given)
        results = predictor.postprocess(network(images), images, given)
        return [result.boxes.data.cpu().numpy() for result in results]

    return detect


def ours(model: Any, frames: np.ndarray) -> Detect:
    def detect() -> Boxes:
        found = model(frames)
        rows = np.dstack([found["boxes"], found["scores"], found["labels"]])
        return [each[:count] for each, count in zip(rows, found["count"], strict=True)]

    return detect


def shared(one: Boxes, other: Boxes) -> float:
    """Return the share of both sides' boxes that the other has too, to 2 pixels or 2% of a side."""
    matched = []
    for a, b in zip(one, other, strict=True):
        slack = np.maximum(2, 0.02 * (a[:, 2:4] - a[:, :2]).max(1, keepdims=True))
        gaps = np.abs(a[:, None] - b[None])
        same = (gaps[..., :4].max(2) <= slack) & (gaps[..., 4] <= 0.05) & (gaps[..., 5] == 0)
        matched += [*same.any(0), *same.any(1)]
    return float(np.mean(matched))


class _InHalf(torch.nn.Module):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).half()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images.half()).float()


def plain_plans(network: torch.nn.Module, graph: Path, device: str) -> dict[int, Any]:
    """Export in FP16, and build with TensorRT's defaults for each batch."""
    example = {"images": torch.zeros(1, 3, SIDE, SIDE, device=device)}
    networks.export(_InHalf(network).to(device), example, graph)
    return {
        batch: plain_pipeline.build(graph, [{"images": torch.empty(batch, 3, SIDE, SIDE)}] * 3)
        for batch in LEAST_SPEEDUPS
    }


def running(plan: Any, batch: int) -> dict[str, Network]:
    """Run a plan as Ultralytics' backend does, on an input that it copies into."""
    bare, bound = contenders._Bare(plan), torch.zeros(batch, 3, SIDE, SIDE, device="cuda")

    def network(launch: Callable[[], torch.Tensor]) -> Network:
        return lambda images: (bound.copy_(images), launch())[1]

    plain, other = (bare.enqueuer({"images": bound}) for _ in range(2))
    return {PLAIN: network(plain), "plain + graph": network(contenders.graphed(other))}


def on_the_cpu(source: Path) -> Network:
    model = trtsmith.load(source, device="cpu")
    return lambda images: torch.from_numpy(model(images.numpy())["output"])


def milliseconds(*ways: Detect) -> list[float]:
    """The ways take turns, so that a drift of the clocks falls on all alike."""
    rounds = [[time_calls(way, SECONDS).median_ms for way in ways] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def agree(ways: dict[str, Detect], batch: int, precision: str) -> bool:
    """Print and judge each way's boxes, beside those of the first."""
    first, *_ = found = [way() for way in ways.values()]
    shares = [shared(first, boxes) for boxes in found]
    for name, boxes, share in zip(ways, found, shares, strict=True):
        print(
            f"{precision}, batch {batch}, {name}: {sum(map(len, boxes))} boxes, {share:.1%} shared"
        )
    return min(shares) >= LEAST_SHARED[precision]


def timed(engines: dict[str, Path], plans: dict[int, Any], frames: np.ndarray) -> bool:
    loaded = {name: trtsmith.load(path) for name, path in engines.items()}
    ways = {
        batch: {n: theirs(each, frames[:batch], "cuda") for n, each in running(plan, batch).items()}
        | {name: ours(engine, frames[:batch]) for name, engine in loaded.items()}
        for batch, plan in plans.items()
    }
    passed = True
    for batch, each in ways.items():
        passed &= agree(each, batch, "fp16")
        times = dict(zip(each, milliseconds(*each.values()), strict=True))
        for name, taken in times.items():
            print(
                f"Batch {batch}, {name}: {taken:.2f} ms, {times[PLAIN] / taken:.1f} times as fast"
            )
        for name, engine in loaded.items():
            compute = statistics.median(engine._device_seconds({"images": frames[:batch]}, 20))
            print(f"Batch {batch}, {name}: the GPU takes {compute * 1e3:.2f} ms")
        passed &= times[PLAIN] / times[BOUNDED] >= LEAST_SPEEDUPS[batch]
    return passed


def main(check: bool, folder: Path) -> bool:
    torch.set_grad_enabled(False)
    if not check:
        importlib.import_module("torchvision")  # Only then does Ultralytics take its fast NMS.
        torch.cuda.set_stream(torch.cuda.Stream())
    most = max(LEAST_SPEEDUPS)
    network, candidates = detector_for(frames := camera_frames(most))
    print(f"Candidates by frame: {candidates}")
    source, half = folder / "source.onnx", folder / "half.onnx"
    networks.export(network, {"images": torch.zeros(1, 3, SIDE, SIDE)}, source)
    options = {
        "batch": (1, most, most), "frames": f"{HEIGHT},{WIDTH}", "fit": "letterbox", "data": frames,
        "decode": "boxes", "box_layout": "yolov8", "min_score": MIN_SCORE, "iou": IOU,
    }  # fmt: skip

    def build(room: int | None) -> Path:
        given, engine = folder / f"{room}.onnx", folder / f"{room}.engine"
        built = trtsmith.build(source, engine, save_onnx=given, max_candidates=room, **options)
        print(f"Built with {built.tensorrt}, and verified on {built.verification.ran_on}")
        return given if check else engine

    with ThreadPoolExecutor() as threads:
        building = threads.map(build, ROOMS.values())
        plans = plain_plans(network, half, "cpu" if check else "cuda")
        built = dict(zip(ROOMS, building, strict=True))
    if not check:
        return timed(built, plans, frames)
    whole = {"ours": trtsmith.export(source, folder / "whole.onnx", **options).path}
    verdicts = []
    for precision, plain, graphs in (("fp32", source, whole), ("fp16", half, built)):
        ways = {PLAIN: theirs(on_the_cpu(plain), frames, "cpu")}
        ways |= {n: ours(trtsmith.load(path, device="cpu"), frames) for n, path in graphs.items()}
        verdicts.append(agree(ways, most, precision))
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="compare on the CPU, and time nothing")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(parser.parse_args().check, Path(scratch)) else 1)
