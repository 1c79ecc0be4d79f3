"""From a video to boxes with two commands. This script only supplies a model and a video."""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path

import stand_ins


def trtsmith(*words: object) -> dict:
    """Show a command, run it, and return its result."""
    command = ["trtsmith", *map(str, words)]
    print("$", shlex.join(command), flush=True)
    done = subprocess.run([sys.executable, "-m", *command, "--json"], stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="your own .pt; by default a random YOLO11n")
    parser.add_argument("--video", type=Path, help="your own; by default a drawn one")
    parser.add_argument("--frames", help="your video's height and width, such as 1080,1920")
    parser.add_argument("--out", type=Path, default=Path("out/detector"))
    parser.add_argument(
        "--small", action="store_true", help="a model of 64 pixels, and batches of 2"
    )
    options = parser.parse_args()
    side, size, batch = (64, (72, 128), "2") if options.small else (640, (1080, 1920), "1:8:8")
    (out := options.out).mkdir(parents=True, exist_ok=True)
    video = options.video or stand_ins.video(out / "street.mp4", size)
    model = options.model or stand_ins.detector(out / "yolo11n.pt", side, video)
    engine, graph, boxes = out / "yolo.engine", out / "yolo.onnx", out / "boxes.jsonl"

    built = trtsmith(
        "build", model, "-o", engine, "--allow-pickle", "--decode", "boxes", "--batch", batch,
        "--frames", options.frames or "{},{}".format(*size), "--data", video,
        "--report", out / "report.html", "--save-onnx", graph,
    )  # fmt: skip
    if not (executed := built["verification"]["engine_executed"]):
        print("There is no GPU for the engine, so its graph is run on ONNX Runtime.")
    ran = trtsmith(
        "run", engine if executed else graph, "--data", video, "-o", boxes,
        "--draw", out / "boxes.mp4",
    )  # fmt: skip

    with boxes.open(encoding="utf-8") as lines:
        count = sum(json.loads(line)["count"] for line in lines)
    print(f"{count} boxes in {ran['samples']} frames, on {ran['ran_on']}")
    print(f"See {boxes}, {out / 'boxes.mp4'} and {out / 'report.html'}")


if __name__ == "__main__":
    main()
