import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize(
    ("name", "needs", "words", "files"),
    [
        pytest.param("detector", "ultralytics", r"(?s)\$ trtsmith build .*\$ trtsmith run .*\n[1-9]\d* boxes in 24 frames", ["report.html", "boxes.jsonl", "boxes.mp4"], marks=pytest.mark.ultralytics),
        ("diffusion", "diffusers", r"(?s)fp32: .*weights.*fp16: .*int8", ["fp16.html", "pictures.png"]),
        ("brain_mri", "paddle", r"(?s)SYNTHETIC.* 1\.0000  ONNX Runtime", ["report.html", "masks.png", "scores_synthetic_1_synthetic_1.nii.gz"]),
        ("reflect_padding", "torch", r"\(2, 3, 63, 9\) +error", ["report.html"]),
    ],
)  # fmt: skip
def test_an_example_runs_small_on_the_public_interface(name, needs, words, files):
    pytest.importorskip(needs)
    script = EXAMPLES / name / "run.py"
    assert "from trtsmith" not in script.read_text()
    done = subprocess.run(
        [sys.executable, script, "--small", "--out", "."], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert re.search(words, done.stdout), done.stdout
    assert all(Path(file).stat().st_size for file in files)
