"""Weights stay on their model's device, and no other device or backend is touched."""

import re
from pathlib import Path

import apart
import keras
import pytest

import regraft


def backends(*names):
    """The active one always, and the others on request."""
    others = [pytest.mark.thorough]
    return [
        pytest.param(name, marks=[apart.needs(name), *others * (name != keras.backend.backend())]) for name in names
    ]


@pytest.mark.parametrize("prefix", ["case_", pytest.param("further_", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("backend", backends("tensorflow", "jax"))
@pytest.mark.core
def test_a_model_on_the_second_device_stays_there(backend, prefix):
    apart.assert_cases_pass("second_device.py", apart.cases_in("second_device.py", prefix), KERAS_BACKEND=backend)


@pytest.mark.thorough
@pytest.mark.parametrize("backend", backends("tensorflow", "jax", "torch"))
def test_no_other_backend_is_started(backend):
    cases = ["case_importing_starts_no_device", "case_using_it_starts_no_other_backend"]
    apart.assert_cases_pass("one_backend.py", cases, KERAS_BACKEND=backend)


@pytest.mark.parametrize("backend", backends("jax", "torch"))
@pytest.mark.core
def test_it_works_without_tensorflow(backend):
    cases = apart.cases_in("one_backend.py")
    apart.assert_cases_pass("one_backend.py", cases, KERAS_BACKEND=backend, WITHOUT_TENSORFLOW="1")


def test_no_setting_for_devices_or_their_memory_is_named():
    setting = re.compile(
        "memory_growth|GPU_ALLOW_GROWTH|visible_devices|logical_device_conf|soft_device_placement|XLA_PYTHON_CLIENT"
        r"|XLA_FLAGS|JAX_PLATFORM|jax\.config\.update|memory_fraction|ALLOC_CONF|set_default_device|\.set_device",
        re.IGNORECASE,
    )
    sources = list(Path(regraft.__file__).parent.rglob("*.py"))
    assert sources
    assert not [path.name for path in sources if setting.search(path.read_text(encoding="utf-8"))]
