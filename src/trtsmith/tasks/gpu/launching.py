"""Starts the kernels of `kernels.cu`. Each takes the address of its orders on the GPU."""

import ctypes
import functools
from pathlib import Path
from typing import Any

from trtsmith.runtime.cuda import Context, check, driver

_THREADS = 256  # In a block.


def launch(context: Context, name: str, threads: int, rows: int, orders: int, stream: Any) -> None:
    """Each of so many rows gets at least so many threads."""
    grid, arguments = (-(-threads // _THREADS), rows, 1), ((orders,), (ctypes.c_void_p,))
    kernel = _kernel(context, name)
    check(driver.cuLaunchKernel(kernel, *grid, _THREADS, 1, 1, 0, stream, arguments, 0))


def aligned(size: int) -> int:
    return -(-size // 256) * 256


@functools.cache
def _kernel(context: Context, name: str) -> Any:
    return check(driver.cuModuleGetFunction(_module(context), name.encode()))


@functools.cache
def _module(context: Context) -> Any:
    """The driver compiles it for its GPU, and keeps the result in its own cache."""
    code = Path(__file__).with_name("kernels.ptx").read_bytes()
    return check(driver.cuModuleLoadData(code + b"\0"))
