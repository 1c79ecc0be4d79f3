"""trtsmith's CUDA kernels as loops on the CPU, for the stand-in driver."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from trtsmith.tasks import gpu

SOURCE = Path(gpu.__file__).with_name("kernels.cu")
_AROUND = r"""
#include <math.h>
#define __device__ static
static int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
static float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
static void atomicMax(int* held, int value) { if (value > *held) *held = value; }
#define __global__
static struct { unsigned x, y; } blockIdx, threadIdx, blockDim, gridDim;
#include "%s"
#define LAUNCH(kernel) extern "C" void launch_##kernel(int columns, int rows, int threads, Byte* spare) { \
    gridDim.x = columns, blockDim.x = threads; \
    for (blockIdx.y = 0; blockIdx.y < rows; ++blockIdx.y) \
        for (blockIdx.x = 0; blockIdx.x < columns; ++blockIdx.x) \
            for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kernel(spare); }
LAUNCH(fetch) LAUNCH(fit) LAUNCH(powers) LAUNCH(bands) LAUNCH(levels)
"""


@functools.cache
def compiled():
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-O1", "-shared", "-fPIC", "-xc++", "-", "-o", f"{folder}/kernels.so"]
        subprocess.run(command, input=_AROUND % SOURCE, text=True, check=True)
        return ctypes.CDLL(f"{folder}/kernels.so")
