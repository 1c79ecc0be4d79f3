"""The guide's script runs on a cluster of Ray, which stays on this machine."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import mock_hub
import numpy as np
import pytest

import trtsmith

GUIDE = Path(__file__).parents[2] / "docs/guides/ray.md"
_ON_A_LOCAL_CLUSTER = """
import ray, runpy, sys
ray.init("local", num_cpus=4, num_gpus=0, include_dashboard=False, object_store_memory=200 << 20, _temp_dir=sys.argv.pop(1))
runpy.run_path("label.py", run_name="__main__")
"""


def only_on_loopback():
    """Without this file, Ray asks the clouds' metadata servers where it runs, statistics or none."""
    Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    own = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return own | {
        "HOME": os.getcwd(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, its nodes then use 127.0.0.1.
    }


@pytest.mark.ray
def test_the_guides_script_labels_each_row(cli, monkeypatch):
    pytest.importorskip("ray.data")
    from pyarrow import parquet

    (export,) = re.findall(r"(?m)^trtsmith (export hf://(\S+) .*)", GUIDE.read_text())
    mock_hub.classifier(f"hub/{export[1]}")
    with mock_hub.serving(monkeypatch):
        cli(*export[0].split())
    Path("label.py").write_text(re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)[0])
    (command,) = re.findall(r"(?m)^python label.py (.*)", GUIDE.read_text())
    good, bad = np.random.default_rng(0).integers(0, 8, (2, 40_000))
    reviews = ["good " * (2 * g + 1) + "bad " * 2 * b for g, b in zip(good, bad, strict=True)]
    Path("reviews.csv").write_text("id,review\n" + "".join(map("{},{}\n".format, range(40_000), reviews)))  # fmt: skip
    with tempfile.TemporaryDirectory() as sockets:  # Their paths must be short.
        words = [sys.executable, "-c", _ON_A_LOCAL_CLUSTER, sockets, *command.split()]
        subprocess.run(words, env=only_on_loopback(), check=True)
    found = parquet.read_table("labelled").sort_by("id").to_pydict()
    with trtsmith.load("sst.onnx") as model:
        expected = model.predict(reviews)
    assert found["id"] == list(range(40_000)) and found["review"] == reviews
    assert found["label"] == [each["label"] for each in expected]
    assert found["score"] == pytest.approx([each["score"] for each in expected], abs=1e-5)
    clear = np.abs(good - bad) > 1
    assert np.array_equal(np.equal(found["label"], "POSITIVE")[clear], (good > bad)[clear])
