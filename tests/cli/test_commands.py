import csv
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from samples import skip_unless_it_can_export, snapshot

import plainnet
from plainnet import terminal


def test_help_imports_nothing_heavy():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "plainnet", "--help"], capture_output=True, text=True
    )
    assert shown.returncode == 0 and all(name in shown.stdout for name in ("train", "resume", "evaluate", "predict"))
    assert not any(library in shown.stderr for library in ("torch", "numpy", "numba"))


def test_one_image_is_predicted_without_loading_the_kernels(trained, photos):
    photo = next(photos.glob("*/*"))
    arguments = ["-X", "importtime", "-m", "plainnet", "predict", trained.run, photo, "--json"]
    shown = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    found = json.loads(shown.stdout)["top"][0]
    expected = trained.predict(photo)["top"][0]
    assert "numba" not in shown.stderr and found == pytest.approx(expected, abs=1e-5)


def test_a_command_ends_with_its_own_words(photos):
    arguments = ["-m", "plainnet", "train", photos, "--epochs", "1", "--width", "0.125", "--out", "run"]
    said = subprocess.run([sys.executable, *arguments], capture_output=True, text=True).stderr
    assert said.endswith("The model and its report are in run\n")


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


def test_a_bad_file_in_a_folder_is_named_and_skipped(command, trained, photos):
    Path(shutil.copytree(photos / "red", "red"), "001.png").write_bytes(b"\x89PNG")
    code, out, err = command("predict", trained.run, "red")
    assert (code, len(out.splitlines())) == (0, 20) and "001.png" in err and "Skipped 1 of 21" in err


def test_features_stream_to_files_in_the_order_of_their_paths(command, trained, photos, monkeypatch):
    monkeypatch.setattr("plainnet.model.infer._MOST_IMAGES_PER_BATCH", 7)
    Path(shutil.copytree(photos, "data"), "green", "bad.png").touch()
    code, out, _ = command(
        "features", trained.run, "data", "--layer", "fc6", "--layer", "pool2", "--out", "f", "--json"
    )
    assert (code, json.loads(out)["layers"]) == (0, {"fc6": [60, 3], "pool2": [60, 128, 8, 8]})
    expected = trained.features(Path("f/paths.txt").read_text().splitlines(), ["fc6", "pool2"])
    for layer, array in expected.items():
        np.testing.assert_allclose(np.load(f"f/{layer}.npy"), array, atol=1e-4)


def test_explain_draws_a_picture(command, trained, photos):
    code, out, _ = command("explain", trained.run, photos / "red" / "000.png", "--class", "green", "--json")
    assert code == 0 and json.loads(out).items() >= {"label": "green", "index": 1, "layer": "relu4_2"}.items()
    assert plainnet.read_image("000.gradcam.png").shape == (224, 448, 3)


def test_compare_takes_trains_flags(command, photos):
    flags = "--vary dense=8:4,none --seeds 1 --epochs 1 --width 0.125 --no-mirror --out table"
    code, out, _ = command("compare", photos, *flags.split())
    assert code == 0 and [line.split()[0] for line in out.splitlines()] == ["dense", "8:4", "none"]
    assert {plainnet.load(run).options.dense for run in Path("runs/arms").iterdir()} == {(8, 4), ()}
    assert json.loads(command("compare", photos, *flags.split(), "--json")[1])["arms"][1]["margin"] is None


def test_summary(command):
    listing = command("summary")[1].splitlines()
    assert [line.split()[0] for line in listing if "ImageNet" in line][-2:] == ["vgg19_bn", "alexnet"]
    shown = command("summary", "alexnet_2012")[1]
    assert all(figure in shown for figure in ("96 x 55 x 55", "60,965,224", "659,272", "243.9 MB"))
    assert json.loads(command("summary", "vgg16", "--size", 64, "--json")[1])["layers"][0]["shape"] == [64, 64, 64]


def test_network_flags_reach_the_model_file(command, photos):
    flags = "--activation tanh --no-lrn --pooling plain --dropout 0.1 --batch-norm --width 0.25 --dense 8,4 --size 16"
    command("train", photos, *f"--arch alexnet_cifar --epochs 1 --out run --drop-conv conv3 --kernel 5 {flags}".split())
    assert len(plainnet.load("run").options.given()) == 10
    layers = [layer["name"] for layer in json.loads(command("summary", "run", "--json")[1])["layers"]]
    assert " ".join(layers).startswith("conv1 bn1 tanh1 pool1 conv2 bn2 tanh2 pool2 conv4 bn4 tanh4 pool5")
    assert (
        json.loads(command("evaluate", "run", "run", "--data", photos, "--protocol", "flip", "--json")[1])["images"]
        == 12
    )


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
        ("predict MODEL PHOTOS cut.tar.gz --out earlier.csv", "cut.tar.gz: it is not an image"),
        ("predict MODEL PHOTOS --out cut.safetensors", "must end in .csv"),
        ("predict MODEL PHOTOS --out nowhere/table.csv", "Cannot write"),
        ("predict MODEL PHOTOS --top 0", "at least 1"),
        ("predict MODEL PHOTOS --std 1,2", "three finite numbers"),
        ("train PHOTOS --arch alexnet --size 62", "minimum is 63"),
        ("train PHOTOS --dense 5x5", "--dense takes numbers"),
        ("train PHOTOS --scale 20", "at least 32"),
        ("evaluate MODEL --data PHOTOS --scales 8", "from 32"),
        ("train PHOTOS --head-only --epochs 3", "Leave out --epochs"),
        ("train PHOTOS --fit squash", "crop, pad, stretch"),
        ("train PHOTOS --weights MODEL --train-from fc6", "conv1_1"),
        ("evaluate MODEL --data PHOTOS --report earlier.csv", "must end in .html"),
        ("explain MODEL PHOTOS --out one.png", "must be a folder"),
        ("explain MODEL one.png --class teal", "blue, green, red"),
        ("explain MODEL one.png --layer fc6", "needs a layer with maps"),
        ("explain MODEL one.png --out one.png", "would replace"),
        ("features MODEL PHOTOS --layer relu9 --out new", "relu5_2"),
        ("features MODEL PHOTOS --layer pool1 --pool median --out new", "mean, max"),
        ("features MODEL PHOTOS --layer pool1 --out .", "not an empty folder"),
        ("features MODEL PHOTOS PHOTOS PHOTOS PHOTOS PHOTOS cut.tar.gz --layer pool5 --out new", "not an image"),
        ("compare PHOTOS --vary colour=a,b", "learning_rate"),
        ("compare PHOTOS --vary lrn=maybe,on", "on, true"),
        ("compare PHOTOS --vary seed=1,2", "same images and seeds"),
        ("compare PHOTOS --vary epochs=1", "two values"),
        ("compare PHOTOS --vary epochs=1,2 --epochs 3", "both varied and set"),
        ("compare PHOTOS --vary activation=relu,default", "the same run"),
        ("compare PHOTOS --vary activation=relu,swish", "swish"),
        ("summary vgg17", "'vgg17'"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(command, trained, photos, tmp_path, arguments, cause):
    Path("cut.tar.gz").write_bytes(Path(shutil.make_archive("whole", "gztar", photos)).read_bytes()[:9999])
    Path("cut.safetensors").write_bytes((trained.run / "model.safetensors").read_bytes()[:99_999])
    Path("earlier.csv").write_text("path,label,probability,label_2,probability_2\n")
    Path("empty").mkdir()
    shutil.copy(photos / "red" / "000.png", "one.png")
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


def test_export_writes_a_checked_graph(command, trained):
    skip_unless_it_can_export("net.onnx")
    code, out, _ = command("export", trained.run, "net.onnx", "--json")
    assert code == 0 and json.loads(out)["relative_error"] < 1e-4 and Path("net.onnx").stat().st_size > 30e6
    assert command("export", trained.run, "net.pth")[0] == 2
