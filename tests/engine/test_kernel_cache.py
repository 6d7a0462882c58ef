import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest

from plainnet.kernels import head_start, jit, usual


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
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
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


def test_what_is_compiled_ahead_is_found_and_then_no_process_starts(monkeypatch, caplog):
    monkeypatch.setitem(usual.WORK, "inference", [jit.Kernel(double, "void(CPointer(int64))")])
    monkeypatch.setattr(subprocess, "Popen", None)
    usual.compile_all("inference")
    with head_start.compiling_ahead("inference"):
        assert cache_hits() == 1 and not caplog.text


def test_processes_that_compile_ahead_end_with_the_command(monkeypatch, command):
    started = []
    popen = subprocess.Popen
    monkeypatch.setattr("joblib.cpu_count", lambda: 3)
    monkeypatch.setattr(
        subprocess, "Popen", lambda *args, **kwargs: started.append(popen(*args, **kwargs)) or started[-1]
    )
    assert command("predict", "--help")[0] == command("summary")[0] == 0 and not started
    assert command("predict", "missing.safetensors", "missing.jpg")[0] == 2
    assert [process.returncode is not None for process in started] == [True, True]


def test_compiling_ahead_needs_no_pytorch():
    script = "import sys, plainnet.kernels.usual; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
