import os
import time

import pytest

from plainnet.parallel import in_parallel
from plainnet.runtime import choose_threads


def test_threads_follow_a_containers_quota(monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 192)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # joblib takes the least of this, the quota and the affinity
    assert choose_threads(None) == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux's processor affinity")
def test_threads_follow_affinity(monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 192)
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, [min(allowed)])
        assert choose_threads(None) == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_parallel_work_keeps_its_order_and_runs_only_a_little_ahead():
    started = []

    def slow(item):
        started.append(item)
        end = time.thread_time() + 0.001
        while time.thread_time() < end:
            pass
        return item

    for index, outcome in enumerate(in_parallel(slow, range(100), 2)):
        assert outcome == index and len(started) <= index + 32
