import gc
import json
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

from trtsmith.core.files import cache_folder
from trtsmith.runtime.cuda import find_gpu

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
gc.set_threshold(20_000)  # With several frameworks loaded, each full collection is slow.


def pytest_collection_modifyitems(items):
    if find_gpu() is None:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="executes an engine, and there is no GPU"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRTSMITH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(cache_folder("stages"), ignore_errors=True)  # Each test computes its own.


@pytest.fixture(autouse=True)
def seeded_weights():
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture
def cli():
    """Runs the command on a machine that seems to have no GPU, unless `gpu=True`."""

    def run(*arguments, status=0, gpu=False, **environment):
        hidden = {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(
            [sys.executable, "-m", "trtsmith", *map(str, arguments)],
            capture_output=True,
            text=True,
            errors="replace",
            env=os.environ | hidden | environment,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr or "--debug" in arguments
        assert "unexpectedly" not in done.stderr
        done.json = json.loads(done.stdout) if "--json" in arguments else None
        return done

    return run
