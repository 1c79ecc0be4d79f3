"""Other libraries' GPU arrays: where they are, which stream they belong to, and making more.

No library is imported here. Whoever passes its arrays has imported it already.
"""

import abc
import itertools
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from trtsmith.core.arrays import is_float, lossy_conversion
from trtsmith.core.tensors import Shape, TensorSpec
from trtsmith.errors import InputError
from trtsmith.runtime.cuda import check, driver
from trtsmith.runtime.memory import OwnedBuffer, byte_size

_DLPACK_GPU = (2, 13)  # Device memory and managed memory.


class Library(abc.ABC):
    """One call's dealings with the library that owns its arrays."""

    repeats = False  # Whether it offers `addresses_if_alike`.

    def __init__(self, example: Any, gpu: int, stream: Any) -> None:
        self._example, self._gpu, self.stream = example, gpu, stream

    def addresses_if_alike(self, arrays: Sequence[Any]) -> tuple[int, ...] | None:
        """Return the addresses of a later call's arrays, if they are just like this call's."""
        return None

    @abc.abstractmethod
    def view(self, spec: TensorSpec, array: Any) -> tuple[Any, int]:
        """Return a contiguous array of the input's type, and its address."""

    @abc.abstractmethod
    def empty(self, spec: TensorSpec, shape: Shape) -> tuple[Any, int]:
        """Return a new array, and its address."""

    def upload(self, spec: TensorSpec, array: np.ndarray) -> tuple[Any, int]:
        """Send a host array that came beside GPU arrays, such as a time step."""
        copy, address = self.empty(spec, array.shape)
        pageable = array.copy()  # The driver has read pageable memory by the time it returns.
        check(driver.cuMemcpyHtoDAsync(address, pageable.ctypes.data, array.nbytes, self.stream))
        return copy, address

    def hand_over(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return arrays

    def _check_gpu(self, spec: TensorSpec, index: int) -> None:
        if index != self._gpu:
            raise InputError(
                f"Input {spec.name!r} is on GPU {index}, and the engine on GPU {self._gpu}. "
                f"Move it, or load the engine with device={index}."
            )


class _Torch(Library):
    repeats = True

    def __init__(self, example: Any, gpu: int, stream: Any) -> None:
        self._torch = torch = sys.modules["torch"]
        self._current_stream = getattr(  # The private one is ten times quicker.
            torch._C,
            "_cuda_getCurrentRawStream",
            lambda i: torch.cuda.current_stream(i).cuda_stream,
        )
        self._device, self._inference = torch.device("cuda", gpu), torch.is_inference_mode_enabled()
        self._seen: list[tuple[Any, Any, int]] = []  # The shape, type and GPU of each input.
        super().__init__(example, gpu, self._current_stream(gpu))

    def addresses_if_alike(self, arrays: Sequence[Any]) -> tuple[int, ...] | None:
        torch, addresses = self._torch, []
        for array, seen in itertools.zip_longest(arrays, self._seen):
            if not (
                type(array) is torch.Tensor
                and (array.shape, array.dtype, array.get_device()) == seen
                and array.is_contiguous()
            ):
                return None
            addresses.append(array.data_ptr())
        now = self._current_stream(self._gpu), torch.is_inference_mode_enabled()
        return tuple(addresses) if now == (self.stream, self._inference) else None

    def view(self, spec: TensorSpec, array: Any) -> tuple[Any, int]:
        self._check_gpu(spec, array.get_device())
        dtype = getattr(self._torch, spec.dtype)
        if array.dtype != dtype:
            array = _checked(self._torch, spec, array, array.to(dtype))
        array = array.contiguous()
        self._seen.append((array.shape, dtype, self._gpu))
        return array, array.data_ptr()

    def empty(self, spec: TensorSpec, shape: Shape) -> tuple[Any, int]:
        array = self._torch.empty(
            shape, dtype=getattr(self._torch, spec.dtype), device=self._device
        )
        return array, array.data_ptr()


class _Cupy(Library):
    def __init__(self, example: Any, gpu: int, stream: Any) -> None:
        self._cupy = sys.modules["cupy"]
        super().__init__(example, gpu, self._cupy.cuda.get_current_stream(gpu).ptr)

    def view(self, spec: TensorSpec, array: Any) -> tuple[Any, int]:
        self._check_gpu(spec, array.device.id)
        if array.dtype != spec.dtype:
            array = _checked(self._cupy, spec, array, array.astype(spec.dtype))
        array = array if array.flags.c_contiguous else array.copy(order="C")
        return array, array.data.ptr

    def empty(self, spec: TensorSpec, shape: Shape) -> tuple[Any, int]:
        array = self._cupy.empty(shape, spec.dtype)
        return array, array.data.ptr


class _DLPack(Library):
    """Waits for the GPU before it returns, as the protocol names no stream for the results."""

    def view(self, spec: TensorSpec, array: Any) -> tuple[Any, int]:
        from cuda.core.utils import StridedMemoryView

        view = StridedMemoryView.from_dlpack(array, int(self.stream))
        self._check_gpu(spec, view.device_id)
        _require_plain(spec, view.dtype, view.shape, view.strides, 1)
        return view, view.ptr

    def empty(self, spec: TensorSpec, shape: Shape) -> tuple[Any, int]:
        from cuda.core import Buffer
        from cuda.core.utils import StridedMemoryView

        dtype = np.dtype(spec.dtype)
        memory = OwnedBuffer(self._gpu, max(byte_size(shape, dtype), 1))
        buffer = Buffer.from_handle(memory.address, memory.size, owner=memory)
        return StridedMemoryView.from_buffer(buffer, shape, dtype=dtype), memory.address

    def hand_over(self, arrays: Sequence[Any]) -> Sequence[Any]:
        check(driver.cuStreamSynchronize(self.stream))
        if not hasattr(self._example, "__array_namespace__"):
            return arrays
        return [self._example.__array_namespace__().from_dlpack(array) for array in arrays]


class CudaArray:
    """A result for PyCUDA or Numba, which read it through `__cuda_array_interface__`."""

    def __init__(self, memory: OwnedBuffer, shape: Shape, dtype: np.dtype) -> None:
        self._memory, self.shape, self.dtype = memory, shape, dtype
        self.__cuda_array_interface__ = {
            "version": 3, "shape": shape, "typestr": dtype.str, "data": (memory.address, False),
        }  # fmt: skip


class _ArrayInterface(Library):
    """Waits for the GPU before and after a call, as these arrays need not name their stream."""

    def view(self, spec: TensorSpec, array: Any) -> tuple[Any, int]:
        told = array.__cuda_array_interface__
        dtype, (address, _) = np.dtype(told["typestr"]), told["data"]
        _require_plain(spec, dtype, told["shape"], told.get("strides"), dtype.itemsize)
        if address:
            ordinal = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            self._check_gpu(spec, check(driver.cuPointerGetAttribute(ordinal, address)))
        stream = told.get("stream")
        check(driver.cuStreamSynchronize(stream) if stream else driver.cuCtxSynchronize())
        return SimpleNamespace(shape=tuple(told["shape"]), owner=array), address

    def empty(self, spec: TensorSpec, shape: Shape) -> tuple[Any, int]:
        memory = OwnedBuffer(self._gpu, max(byte_size(shape, spec.dtype), 1))
        return CudaArray(memory, shape, np.dtype(spec.dtype)), memory.address

    def hand_over(self, arrays: Sequence[Any]) -> Sequence[Any]:
        check(driver.cuStreamSynchronize(self.stream))
        return arrays


def _require_plain(spec: TensorSpec, dtype: Any, shape: Shape, strides: Any, step: int) -> None:
    """Refuse another type, or gaps. `step` is the stride of neighbouring elements."""
    for size, stride in reversed(list(zip(shape, strides or (), strict=False))):
        if size > 1 and stride != step and all(shape):
            raise InputError(f"Input {spec.name!r} is not contiguous. Pass a C-ordered copy.")
        step *= size
    if dtype != spec.dtype:
        raise InputError(f"Input {spec.name!r} holds {dtype}. Convert it to {spec.dtype}.")


def _checked(library: Any, spec: TensorSpec, array: Any, converted: Any) -> Any:
    """Apply the rule of `conform` on the GPU."""
    if is_float(np.dtype(spec.dtype)):
        lost = library.isfinite(array) != library.isfinite(converted)
    else:
        lost = converted != array
    if lost.any():
        raise lossy_conversion(spec, array[lost][0].item())
    return converted


def library_of(array: Any) -> type[Library] | None:
    """Return the library of a GPU array, or None for anything else."""
    if type(array) is np.ndarray:
        return None
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return _Torch if array.is_cuda else None
    if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        return _Cupy
    on_gpu = hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _DLPACK_GPU
    if on_gpu:
        return _DLPack
    return _ArrayInterface if hasattr(array, "__cuda_array_interface__") else None


def foreign_view(spec: TensorSpec, array: Any, gpu: int, stream: Any) -> tuple[Any, int]:
    """View a second library's array, ordered before `stream`."""
    kind = _ArrayInterface if library_of(array) is _ArrayInterface else _DLPack
    return kind(array, gpu, int(stream) or 1).view(spec, array)  # DLPack calls stream 0 "1".
