import ctypes
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest

from plainnet.kernels import jit


def double(words):
    words[0] *= 2


def cache_hits():
    code = jit.Kernel(double, "void(CPointer(int64))").code
    word = ctypes.c_int64(21)
    code.ctypes(ctypes.pointer(word))
    assert word.value == 42
    return code.cache_hits


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAINNET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(jit, "_kernel_folder", jit._kernel_folder.__wrapped__)
    monkeypatch.setattr(jit, "_announce", jit._announce.__wrapped__)


def test_threads_that_start_together_compile_once(caplog):
    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(lambda _: cache_hits(), range(3))) == [0, 1, 1]
    assert caplog.text.count("Compiling") == 1 and numba.config.CACHE_DIR == ""


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_file_that_a_power_cut_left_short_is_replaced(tmp_path, suffix):
    cache_hits()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:30])
    assert [cache_hits() for _ in range(3)] == [0, 0, 1]


def test_without_a_writable_cache_kernels_still_run(tmp_path, caplog):
    (tmp_path / "cache").touch()
    assert [cache_hits(), cache_hits()] == [0, 0] and "set PLAINNET_CACHE" in caplog.text
