import csv
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from samples import snapshot

import plainnet
from plainnet import terminal
from plainnet.cli import main


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["plainnet", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_help_imports_nothing_heavy():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "plainnet", "--help"], capture_output=True, text=True
    )
    assert shown.returncode == 0 and all(name in shown.stdout for name in ("train", "resume", "evaluate", "predict"))
    assert not any(library in shown.stderr for library in ("torch", "numpy", "numba"))


def test_json_is_alone_on_stdout_and_progress_is_plain(command, photos):
    code, out, err = command("train", photos, "--epochs", 2, "--out", "run", "--json")
    result = json.loads(out)
    assert (code, result["split"], result["images"]) == (0, "test", 12)
    assert err.count("\nEpoch ") == 2 and "\x1b" not in err and "\r" not in err
    assert json.loads(command("resume", "run", "--json")[1]) == result
    assert json.loads(command("evaluate", "run", "--data", photos, "--json")[1]).items() <= result.items()


def test_a_terminal_gets_a_bar_with_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with terminal.progress("Training", 4) as advance:
        advance(1)
    shown = capsys.readouterr().err
    assert "25%" in shown and "left" in shown


def test_predict_prints_a_line_for_each_image(command, trained, photos):
    code, out, _ = command("predict", trained.run, photos / "red", photos / "blue" / "002.png", "--top", 2, "--json")
    lines = [json.loads(line) for line in out.splitlines()]
    assert (code, len(lines), lines[-1]["path"]) == (0, 21, str(photos / "blue" / "002.png"))
    assert [line["top"][0]["label"] for line in lines] == ["red"] * 20 + ["blue"]
    assert len(lines[0]["top"]) == 2 and set(lines[0]["top"][0]) == {"label", "index", "probability"}


def test_names_stay_text(command, trained, photos):
    model = plainnet.load(trained.run)
    model.classes = ["[bold]", "\x1b[2J", "=1+1"]
    model.save("odd.safetensors")
    shutil.copy(photos / "red" / "000.png", "@é,.png")
    out = command("predict", "odd.safetensors", "@é,.png")[1]
    assert "[bold]" in out and "\\x1b[2J" in out and "\x1b" not in out
    command("predict", "odd.safetensors", "@é,.png", "--out", "table.csv")
    (row,) = csv.DictReader(Path("table.csv").read_text(encoding="utf-8").splitlines())
    assert (row["path"], row["label"]) == ("'@é,.png", "'=1+1")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train nowhere", "no data at 'nowhere'"),
        ("train cut.tar.gz", "cut.tar.gz is damaged"),
        ("train empty", "holds no images"),
        ("train PHOTOS --out cut.tar.gz/run", "Cannot make the folder"),
        ("resume empty", "no run at 'empty'"),
        ("evaluate nowhere --data digits", "no model at 'nowhere'"),
        ("evaluate cut.safetensors --data digits", "cut.safetensors is cut off"),
        ("evaluate MODEL --data PHOTOS --split other", "no split 'other'"),
        ("predict empty PHOTOS", "no model.safetensors"),
        ("predict MODEL nowhere.png --out earlier.csv", "no image or folder at 'nowhere.png'"),
        ("predict MODEL PHOTOS cut.tar.gz --out earlier.csv", "cut.tar.gz is not an image"),
        ("predict MODEL PHOTOS --out cut.safetensors", "must end in .csv"),
        ("predict MODEL PHOTOS --out nowhere/table.csv", "Cannot write"),
        ("predict MODEL PHOTOS --top 0", "at least 1"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(command, trained, photos, tmp_path, arguments, cause):
    Path("cut.tar.gz").write_bytes(Path(shutil.make_archive("whole", "gztar", photos)).read_bytes()[:9999])
    Path("cut.safetensors").write_bytes((trained.run / "model.safetensors").read_bytes()[:99_999])
    Path("earlier.csv").write_text("keep")
    Path("empty").mkdir()
    before = snapshot(tmp_path)
    code, out, err = command(*({"MODEL": trained.run, "PHOTOS": photos}.get(word, word) for word in arguments.split()))
    assert (code, out, err.count("Error: ")) == (2, "", 1) and cause in err.splitlines()[-1]
    assert snapshot(tmp_path) == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
def test_a_stopped_process_resumes_to_the_same_file(command, trained, photos, stop):
    arguments = [sys.executable, "-m", "plainnet", "train", photos, "--epochs", "3", "--out", "run", "--device", "cpu"]
    hear_ctrl_c = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c) as process:
        next(line for line in process.stderr if line.startswith("Epoch 1/"))
        process.send_signal(getattr(signal, stop))
        rest = process.stderr.read()
    assert process.returncode != 0 and "Traceback" not in rest and ("plainnet resume run" in rest) == (stop == "SIGINT")
    assert command("resume", "run")[0] == 0
    assert Path("run/model.safetensors").read_bytes() == (trained.run / "model.safetensors").read_bytes()
