import tracemalloc

import pytest

from plainnet.engine.cpu.memory import Workspace


def test_a_buffer_is_reused_only_after_its_last_view_is_gone():
    workspace = Workspace()
    first = workspace.empty(1000, 100)
    address = first.data_ptr()
    view = first[5:]
    del first
    second = workspace.empty(1000, 100)
    assert second.data_ptr() != address and address % 64 == 0
    del view
    assert workspace.empty(900, 100).data_ptr() == address


def test_ever_changing_sizes_do_not_pile_up():
    workspace = Workspace()
    tracemalloc.start()
    for size in range(100_000, 1_000_001, 20_000):
        workspace.empty(size)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2 * 4 * 1_000_000


@pytest.mark.parametrize("take", [Workspace.empty, Workspace.scratch])
def test_one_large_call_leaves_nothing_behind_but_a_habit_does(monkeypatch, take):
    monkeypatch.setattr("plainnet.engine.cpu.memory._LARGEST_OWN_SCRATCH", 100_000)
    monkeypatch.setattr("plainnet.engine.cpu.memory._ALWAYS_KEPT", 200_000)
    workspace = Workspace()

    def held_after(size):
        with workspace.during_a_call():
            output = take(workspace, size)
        del output
        return tracemalloc.get_traced_memory()[0] / 4

    tracemalloc.start()
    held = [held_after(size) for size in (100_000, 5_000_000, 100_000, 5_000_000, 5_000_000)]
    tracemalloc.stop()
    assert max(held[:4]) < 200_000 and held[4] > 5_000_000
