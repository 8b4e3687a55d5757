"""Asking each backend where its buffers are, how much memory it uses, and what it sends to the host."""

import ctypes
import functools
import gc
import math
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self
from unittest import mock

import keras
import numpy as np

from regraft.backend import backend

BACKEND = keras.backend.backend()
LIBRARY: Any = sys.modules[BACKEND]
SAMPLE = 64


def address(value: Any) -> int:
    if BACKEND != "tensorflow":
        return int(value.data_ptr() if BACKEND == "torch" else value.unsafe_buffer_pointer())
    capsule = LIBRARY.experimental.dlpack.to_dlpack(value)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return ctypes.c_void_p.from_address(pointer(capsule, b"dltensor")).value or 0  # A DLTensor begins with it.


def wait_for(variables: Sequence[Any]) -> None:
    if BACKEND == "jax":
        LIBRARY.block_until_ready([variable.value for variable in variables])
    elif BACKEND == "tensorflow":
        if "CPU" not in variables[0].value.device:
            LIBRARY.test.experimental.sync_devices()
    elif (device := variables[0].value.device).type != "cpu":
        getattr(LIBRARY, device.type).synchronize(*[device] * (device.type != "mps"))


def device_name(device: str) -> str:
    kind, _, number = device.partition(":")
    if kind != "gpu":
        return platform.machine()
    if BACKEND == "tensorflow":
        visible = LIBRARY.config.get_visible_devices("GPU")
        details = LIBRARY.config.experimental.get_device_details(visible[min(int(number), len(visible) - 1)])
        return str(details.get("device_name", "unnamed"))
    return str(LIBRARY.cuda.get_device_name(int(number)) if BACKEND == "torch" else _jax_device(device).device_kind)


def bytes_in_use(device: str) -> int:
    """The allocator's own count, where it keeps one."""
    gc.collect()
    kind, _, number = device.partition(":")
    if BACKEND == "jax":
        LIBRARY.block_until_ready(LIBRARY.live_arrays())
        if statistics := _jax_device(device).memory_stats():
            return int(statistics["bytes_in_use"])
        return sum({address(each): each.nbytes for each in LIBRARY.live_arrays()}.values())
    if kind == "gpu" and BACKEND == "torch":
        return int(LIBRARY.cuda.memory_allocated(int(number)))
    if kind == "gpu":
        LIBRARY.test.experimental.sync_devices()
        return int(LIBRARY.config.experimental.get_memory_info(device.upper())["current"])
    return sum(_held_by_python().values())


def _held_by_python() -> dict[int, int]:
    """Each buffer's bytes, by its address."""
    if BACKEND == "torch":
        found = [each for each in gc.get_objects() if type(each) in (LIBRARY.Tensor, LIBRARY.nn.Parameter)]
        stores = [each.untyped_storage() for each in found if each.device.type != "meta" and not each.is_sparse]
        return {each.data_ptr(): each.nbytes() for each in stores}
    eager, variable = LIBRARY.__internal__.EagerTensor, type(LIBRARY.Variable(0.0))
    found = [each for each in gc.get_objects() if type(each) in (eager, variable)]
    values = [each.value() if type(each) is variable else each for each in found if each.dtype.is_floating]
    return {address(each): each.shape.num_elements() * each.dtype.size for each in values}


def _jax_device(device: str) -> Any:
    kind, _, number = device.partition(":")
    return next(each for each in LIBRARY.local_devices(backend=kind) if each.id == int(number))


class HostWatch(ExitStack):
    """Inside it, `crossings` gets the bytes, and some distinct values, of each tensor that is brought to the host."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.crossings: list[tuple[int, Any]] = []
        self._device, self._inside = device, False

    def __enter__(self) -> Self:
        # On a CPU, NumPy reads a tensor's memory without calling any of its methods.
        ways = [(np, "array"), (np, "asarray")]
        if BACKEND == "tensorflow":
            ways += [(LIBRARY.__internal__.EagerTensor, "_numpy")]
        elif BACKEND == "torch":
            ways += [(LIBRARY.Tensor, name) for name in ("numpy", "tolist", "cpu")]
        else:
            ways += [(type(keras.ops.zeros(())), name) for name in ("__array__", "tolist")]
        for owner, name in ways:
            self.enter_context(mock.patch.object(owner, name, self._watched(getattr(owner, name))))
        if BACKEND == "tensorflow" and self._device != "cpu:0":
            self.enter_context(_after_each_operation(self._after_operation))
        return self

    def _watched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*arguments: Any, **options: Any) -> Any:
            if self._inside:
                return function(*arguments, **options)
            self._inside = True
            try:
                self._note(arguments[:1])
                return function(*arguments, **options)
            finally:
                self._inside = False

        return watched

    def _after_operation(
        self, kind: Any, inputs: Any, attributes: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        """TensorFlow quietly runs on the host what the device has no kernel for, and copies the inputs there."""
        if graph is None and any(each.device.endswith("CPU:0") for each in outputs or ()):
            sent = [each for each in inputs if str(getattr(each, "device", "")).lower().endswith(self._device)]
            self._watched(lambda _: None)(sent)

    def _note(self, nest: Any) -> None:
        for each in keras.tree.flatten(nest):
            value = backend.tensor_of(each) if isinstance(each, keras.Variable) else each
            if keras.ops.is_tensor(value) and "float" in str(value.dtype):
                array = keras.ops.convert_to_numpy(value).ravel()
                some = array[:: max(1, len(array) // (16 * SAMPLE)) | 1]
                distinct = np.unique(some[some != 0])
                self.crossings.append((array.nbytes, distinct[:: max(1, len(distinct) // SAMPLE)]))


@contextmanager
def _after_each_operation(callback: Callable[..., None]) -> Iterator[None]:
    """For each operation that TensorFlow runs or traces on this thread."""
    from tensorflow.python.framework import op_callbacks

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


@functools.cache
def gpu_kernels() -> dict[str, list[Any]]:
    """By operation. TensorFlow's builds for CUDA register them on a machine with no GPU too. Others have none."""
    if BACKEND != "tensorflow":
        return {}
    from tensorflow.python.framework import kernels

    registered, found = kernels.get_all_registered_kernels().kernel, {}
    for device in ("GPU", "DEFAULT"):  # In the order in which TensorFlow looks.
        for each in registered:
            if each.device_type == device and not each.label:
                found.setdefault(each.op, []).append(each)
        if "MatMul" not in found:
            return {}
    return found


class KernelWatch(ExitStack):
    """Looks up each operation on a tensor of at least `size` values among TensorFlow's kernels for a GPU.

    One whose kernel keeps an argument in the host's memory still says that its outputs are on the GPU.

    Attributes:
        seen: Each such operation, with its dtypes.
        faults: Those that would bring such a tensor to the host, and why.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.seen: set[str] = set()
        self.faults: set[str] = set()
        self._size = size

    def __enter__(self) -> Self:
        self.enter_context(_after_each_operation(self._look_up))
        return self

    def _look_up(self, kind: Any, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any) -> None:
        from tensorflow.python.framework import op_def_registry

        if (definition := op_def_registry.get(kind.decode() if isinstance(kind, bytes) else kind)) is None:
            return  # A traced function, whose operations were seen when it was traced.
        arguments = [*_by_argument(definition.input_arg, inputs), *_by_argument(definition.output_arg, outputs or ())]
        if not (large := {argument.name for argument, tensor in arguments if self._is_large(tensor)}):
            return
        dtypes = {argument.type_attr: tensor.dtype for argument, tensor in arguments if argument.type_attr}
        self.seen.add(name := f"{definition.name}({', '.join(each.name for each in dtypes.values())})")
        kernel = next((each for each in gpu_kernels().get(definition.name, ()) if _takes(each, dtypes)), None)
        if kernel is None:
            self.faults.add(f"{name} has no GPU kernel")
        elif large.intersection(kernel.host_memory_arg):
            self.faults.add(f"{name} works in host memory")

    def _is_large(self, tensor: Any) -> bool:
        """What a trace reads from a variable's handle has no known shape. What has open sizes is a batch."""
        if tensor.dtype in (LIBRARY.resource, LIBRARY.variant):
            return False
        return tensor.shape.rank is None or math.prod(each or 0 for each in tensor.shape) >= self._size


def _by_argument(arguments: Any, values: Any) -> Iterator[tuple[Any, Any]]:
    """Each tensor with the argument of the operation that it is given as. Calls and data sets take lists of any."""
    if any(each.type_list_attr for each in arguments):
        return
    lists = sum(bool(each.number_attr) for each in arguments)
    length = (len(values) - len(arguments) + lists) // max(lists, 1)
    spread = [each for each in arguments for _ in range(length if each.number_attr else 1)]
    for argument, value in zip(spread, values, strict=False):
        if LIBRARY.is_tensor(value):
            yield argument, value


def _takes(kernel: Any, dtypes: dict[str, Any]) -> bool:
    constraints = (each for each in kernel.constraint if each.name in dtypes)
    return all(dtypes[each.name].as_datatype_enum in each.allowed_values.list.type for each in constraints)
