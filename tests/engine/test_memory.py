import tracemalloc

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
