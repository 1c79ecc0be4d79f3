"""Outputs whose size depends on the data. TensorRT asks for their memory while it runs."""

from typing import Any

from trtsmith.errors import TrtsmithError
from trtsmith.runtime.memory import DeviceBuffer, bucket


def make_allocator(api: Any) -> Any:
    """Make an allocator that keeps the last result, and any failure that it could not raise."""

    class Allocator(api.IOutputAllocator):
        def __init__(self) -> None:
            super().__init__()
            self.buffer, self.shape = DeviceBuffer(), tuple[int, ...]()
            self.failure: TrtsmithError | None = None

        def reallocate_output(self, name: str, memory: Any, size: int, *_: Any) -> int:
            try:
                if self.buffer.size < max(size, 1):
                    self.buffer.resize(bucket(size))  # Freeing waits for the GPU.
            except TrtsmithError as error:
                self.failure = error
            return self.buffer.address

        reallocate_output_async = reallocate_output

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return Allocator()
