"""An hour on stage. `REGRAFT_SOAK="7 500"` makes the long form one of 500 actions from seed 7."""

import os
import threading

import pytest

pytest.register_assert_rewrite("soak")
from soak import SHARES, Soak  # noqa: E402

LONG = tuple(map(int, os.environ.get("REGRAFT_SOAK", "1 2000").split()))
CHECKS = ("page", "python", "edited", "went back", "learned", "agreed", "kept bit for bit", "unchanged bit for bit")


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    ("seed", "actions"), [(0, 80), pytest.param(*LONG, marks=[pytest.mark.thorough, pytest.mark.timeout(3600)])]
)
def test_random_actions_during_training_lose_nothing_and_the_page_agrees(seed, actions, monkeypatch, tmp_path):
    threads = set(threading.enumerate())
    soak = Soak(seed, monkeypatch, tmp_path)
    soak.run(actions)
    print(f"{soak.batches} batches, {dict(soak.counts)}")
    assert [name for name in (*SHARES, *CHECKS, "traced") if not soak.counts[name]] == []
    assert soak.batches > actions / 2 and soak.counts["learned"] > actions / 3
    assert set(threading.enumerate()) <= threads
