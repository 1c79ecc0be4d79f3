"""A stand-in for the little that the runtime uses of PyTorch and CuPy, on the stand-in driver."""

import collections
import math
from types import SimpleNamespace

import numpy as np
from stand_in_driver import Work


class Array:
    """Contiguous, and on the stream that was current when it was made."""

    is_cuda = True
    flags = SimpleNamespace(c_contiguous=True)

    def __init__(self, library, shape, dtype):
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self._library, self._stream, self.device = library, library.stream, SimpleNamespace(id=0)
        self._size = math.prod(shape) * self.dtype.itemsize
        self._spare = spare = library.spare[self._stream, self._size]
        self.data = SimpleNamespace(
            ptr=spare.pop() if spare else library.driver.allocate(self._size + 1)
        )

    def __del__(self):
        self._spare.append(self.data.ptr)  # As in those libraries, its stream reuses it at once.

    def data_ptr(self):
        return self.data.ptr

    def get_device(self):
        return self.device.id

    def is_contiguous(self):
        return True

    def contiguous(self):
        return self

    def fill(self, values):
        """Queue the writing of these values."""
        driver = self._library.driver
        target = driver.view(self.data.ptr, self.shape, self.dtype)
        write = Work(lambda: np.copyto(target, values), writes=((self.data.ptr, self._size),))
        driver.submit(self._stream, write)
        return self

    def get(self):
        """Wait for the array's own stream, and no other."""
        self._library.driver.finish(self._stream)
        return self._library.driver.view(self.data.ptr, self.shape, self.dtype).copy()

    def tolist(self):
        return self.get().tolist()


class StandInLibrary:
    """Takes the place of the module `torch` or `cupy`. Set `stream` to change streams."""

    Tensor = ndarray = Array
    float32, int64 = np.dtype("float32"), np.dtype("int64")

    def __init__(self, driver):
        self.driver, self.stream, self.spare = driver, 10, collections.defaultdict(list)
        self._C = SimpleNamespace(_cuda_getCurrentRawStream=lambda _: self.stream)
        self.cuda = SimpleNamespace(get_current_stream=lambda _: SimpleNamespace(ptr=self.stream))

    def device(self, kind, index):
        return kind, index

    def is_inference_mode_enabled(self):
        return False

    def empty(self, shape, dtype, device=None):
        return Array(self, shape, dtype)

    def send(self, arrays):
        return {name: self.empty(x.shape, x.dtype).fill(x) for name, x in arrays.items()}


def fetch(arrays):
    return {name: array.get() for name, array in arrays.items()}
