"""An upload's deadline moves with its progress, within fixed limits."""

from types import SimpleNamespace

import pytest

from client_sdk.runtime import deadline as deadline_module
from client_sdk.runtime.deadline import UploadDeadline


@pytest.fixture
def timer(monkeypatch):
    timer = SimpleNamespace(now=0, monotonic=lambda: timer.now)
    monkeypatch.setattr(deadline_module, "time", timer)
    return timer


def test_stages_extend_deadline_up_to_5_seconds(timer):
    deadline, remaining = UploadDeadline(1.5), []
    for timer.now in range(5):
        deadline.start_stage()
        remaining.append(deadline.get_remaining_seconds())
    assert remaining == [1.5, 1.5, 1.5, 1.5, 1]


def test_expired_deadline_is_not_extended(timer):
    deadline = UploadDeadline(0.5)
    timer.now = 0.5
    with pytest.raises(TimeoutError):
        deadline.start_stage()


def test_exit_ignores_min_timeout(timer):
    deadline = UploadDeadline(0.5, min_timeout=30)
    assert deadline.get_remaining_seconds() == 30
    assert deadline.get_remaining_seconds(is_exiting=True) == 1.5  # With the grace period.
