"""What is worked out on the device for each dtype, and what the devices' libraries say when they are full."""

import sys

import keras
import numpy as np
import pytest

from regraft.backend import backend
from regraft.model.out_of_memory import out_of_memory_in
from regraft.model.variables import SnapshotValue, checksums

BACKEND = keras.backend.backend()


def variable(values, dtype):
    return keras.Variable(keras.ops.cast(np.asarray(values, "float32"), dtype), dtype=dtype, trainable=False)


@pytest.mark.core
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_floats_are_compared_by_their_bits(dtype):
    snapshot = SnapshotValue.of(variable([0.0, np.nan], dtype))
    for _ in range(2):
        assert snapshot.equals(variable([0.0, np.nan], dtype))
        assert not snapshot.equals(variable([-0.0, np.nan], dtype))
        snapshot.move_to_host()


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "bool"])
def test_other_dtypes_are_compared_and_gathered(dtype):
    one = variable([0, 100], dtype)
    assert SnapshotValue.of(one).equals(one) and not SnapshotValue.of(one).equals(variable([0, 0], dtype))
    gathered = backend.to_numpy(backend.gather(backend.read(one), np.array([1, 0]), 0))
    assert gathered.dtype == dtype and np.array_equal(gathered, np.array([100, 0]).astype(dtype))


@pytest.mark.core
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_checksums_see_one_value_change_with_one_fetch_and_no_whole_copy(dtype, monkeypatch):
    values = np.arange(33_001) % 7
    variables = [variable(each, dtype) for each in (values, [*values[:-1], 9], values[::-1], values, 3, [])]
    fetches, cast_sizes, fetch, cast = [], [], backend.to_numpy, keras.ops.cast
    monkeypatch.setattr(backend, "to_numpy", lambda tensor: (fetches.append(1), fetch(tensor))[1])
    monkeypatch.setattr(keras.ops, "cast", lambda x, to: (cast_sizes.append(x.shape[0]), cast(x, to))[1])
    sums = np.frombuffer(checksums(variables), np.float32).reshape(-1, 2)
    assert list(sums[:, 0]) == [values.sum(), values[:-1].sum() + 9, values.sum(), values.sum(), 3, 0]
    assert sums[0, 1] == sums[3, 1] != sums[2, 1]
    assert len(fetches) == 1 and max(cast_sizes) < len(values) / 7


def error_of(kind, text):
    if kind in ("RuntimeError", "ValueError"):
        return {"RuntimeError": RuntimeError, "ValueError": ValueError}[kind](text)
    return getattr(pytest.importorskip("tensorflow").errors, kind)(None, None, text)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("InternalError", "Failed copying input tensor in order to run _EagerConst: Dst tensor is not initialized."),
        ("UnknownError", "Failed to get convolution algorithm. This is probably because cuDNN failed to initialize"),
        ("UnknownError", "Failed to determine best cudnn convolution algorithm. Original error: RESOURCE_EXHAUSTED: "),
        ("UnknownError", "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        ("NotFoundError", "No algorithm worked! Profiling failure on CUDNN engine: UNKNOWN: CUDNN_STATUS_ALLOC_FAILED"),
        ("InternalError", "failed to create cublas handle: CUBLAS_STATUS_ALLOC_FAILED"),
        ("RuntimeError", "INTERNAL: Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY: out of memory"),
        ("RuntimeError", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        ("RuntimeError", "CUDA error: out of memory"),
        ("RuntimeError", "cuFFT error: CUFFT_ALLOC_FAILED"),
        ("RuntimeError", "Unable to find a valid cuDNN algorithm to run convolution"),
        ("RuntimeError", "MPS backend out of memory (MPS allocated: 9.00 GB, other allocations: 1.00 MB)"),
        ("ValueError", "UNKNOWN: CUDNN_STATUS_ALLOC_FAILED"),
        ("ValueError", "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 16777216 bytes."),
    ],
)
def test_a_full_device_is_recognised(kind, text):
    wrapper = ValueError("Exception encountered when calling Dense.call().")
    wrapper.__cause__ = error_of(kind, text)
    assert out_of_memory_in(wrapper) is wrapper.__cause__


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("UnknownError", "KeyError: 'label' in a generator"),
        ("UnknownError", "CUDNN_STATUS_BAD_PARAM"),
        ("InternalError", "CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access was encountered"),
        ("NotFoundError", "No algorithm worked! CUDNN_STATUS_NOT_SUPPORTED"),
        ("NotFoundError", "runs/out of memory/data.tfrecord; No such file or directory"),
        ("InvalidArgumentError", "Expected a number, but got 'Dst tensor is not initialized'"),
        ("RuntimeError", "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"),
        ("ValueError", 'There is no layer "CUDA out of memory".'),
        ("RuntimeError", "The agent's replay buffer is out of memory slots."),
    ],
)
def test_other_errors_are_not_taken_for_it(kind, text):
    assert out_of_memory_in(error_of(kind, text)) is None


@pytest.mark.core
@pytest.mark.skipif(BACKEND != "torch", reason="Only there do layers draw from a device's generator.")
def test_on_apples_gpu_its_own_generator_is_seeded_and_put_back(monkeypatch):
    torch = sys.modules["torch"]
    apples = torch.Generator().manual_seed(1)
    monkeypatch.setattr(torch.mps, "_default_mps_generator", apples)
    monkeypatch.setattr(torch._C, "_has_mps", True)
    of_cpu = torch.initial_seed()
    with backend.seeded("mps:0", 7):
        assert (apples.initial_seed(), torch.initial_seed()) == (7, of_cpu)
    assert apples.initial_seed() == 1
