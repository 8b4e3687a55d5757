"""Weights stay on their model's device, and no other device or backend is touched."""

import re
from pathlib import Path

import apart
import keras
import pytest

import regraft

BACKEND = keras.backend.backend()


@apart.slow
@pytest.mark.core
@pytest.mark.skipif(BACKEND == "torch", reason="PyTorch has only one CPU device")
def test_a_model_on_the_second_device_stays_there():
    apart.assert_cases_pass("second_device.py")


@pytest.mark.core
@pytest.mark.parametrize("backend", sorted({BACKEND, "tensorflow"}))
def test_no_other_backend_is_started(backend):
    """TensorFlow has its turn beside each of the others too, since only then are they sure to be installed."""
    cases = ["case_importing_starts_no_device", "case_using_it_starts_no_other_backend"]
    apart.assert_cases_pass("one_backend.py", cases, KERAS_BACKEND=backend)


@pytest.mark.core
@pytest.mark.skipif(BACKEND == "tensorflow", reason="needs another backend")
def test_it_works_without_tensorflow():
    apart.assert_cases_pass("one_backend.py", WITHOUT_TENSORFLOW="1")


def test_no_setting_for_devices_or_their_memory_is_named():
    setting = re.compile(
        "memory_growth|GPU_ALLOW_GROWTH|visible_devices|logical_device_conf|soft_device_placement|XLA_PYTHON_CLIENT"
        r"|XLA_FLAGS|JAX_PLATFORM|jax\.config\.update|memory_fraction|ALLOC_CONF|set_default_device|\.set_device",
        re.IGNORECASE,
    )
    sources = list(Path(regraft.__file__).parent.rglob("*.py"))
    assert sources
    assert not [path.name for path in sources if setting.search(path.read_text(encoding="utf-8"))]
