"""Runs a step of a benchmark in a fresh process, so that nothing cached shortens its time."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def call(caches: Path, step: Callable[..., Any], *arguments: Any) -> Any:
    """Return the step's result. trtsmith and CUDA keep their caches in the folder `caches`."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _use_caches, (caches,)) as process:
        return process.submit(step, *arguments).result()


def _use_caches(folder: Path) -> None:
    os.environ.update(TRTSMITH_CACHE=str(folder / "trtsmith"), CUDA_CACHE_PATH=str(folder / "cuda"))
