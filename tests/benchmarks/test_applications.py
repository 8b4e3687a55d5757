"""A few small architectures of `keras.applications`, through the checks that the benchmark makes of them all."""

import applications
import pytest


@pytest.mark.parametrize(
    "name", ["MobileNet", "MobileNetV3Small", pytest.param("EfficientNetB0", marks=pytest.mark.thorough)]
)
def test_an_application_opens_round_trips_and_survives_edits_and_a_step(name):
    assert applications.outcome(name) is None
