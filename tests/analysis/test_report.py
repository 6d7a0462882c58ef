import csv
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from samples import make_images, untrained_model

import plainnet

NAMES = ["<script>document.title='run'</script>", "=1+1", "猫 $x^$ {{ 7*7 }}"]
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Odd names, a bad file, a duplicate, and wrong labels among the test images."""
    folder = tmp_path_factory.mktemp("study")
    (images, labels) = make_images(60)
    labels[-4:] = (labels[-4:] + 1) % 3
    images[1] = images[4]
    with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["path", "label", "split"])
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            Image.fromarray(image).save(folder / f"{index}&.png")
            table.writerow([f"{index}&.png", NAMES[label], "train" if index < 45 else "test"])
    (folder / "0&.png").write_text("damaged")
    return plainnet.train(folder / "labels.csv", epochs=3, out=folder / "run", quiet=True)


def test_the_page_is_whole_and_self_contained(run):
    page = (run.run / "report.html").read_text(encoding="utf-8")
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    assert page.count("<img") == 5 + 4 and "<script" not in page and "{{ 7*7 }}" in page
    assert "&lt;td" not in page and "<td>" in page.partition('id="thresholds"')[2]
    for words in ("73.3%", "Skipped files: 1", "duplicate files: 1", "0&amp;.png", "recipe.epochs", "<th>torch"):
        assert words in page


def test_the_page_holds_no_absolute_path(run, tmp_path):
    data = run.run.parent
    rows = [f"{file},{NAMES[1]}" for file in data.glob("[45]*.png")] + [r"C:\Users\ada\gone.png,=1+1"]
    (table := tmp_path / "elsewhere.csv").write_text("path,label\n" + "\n".join(rows))
    plainnet.evaluate(run, table, split="all", report="other.html")
    for page in (run.run / "report.html", Path("other.html")):
        text = re.sub(r'"data:[^"]*"', "", page.read_text(encoding="utf-8"))
        assert str(data.parent) not in text and str(tmp_path) not in text and "Users" not in text
    assert "gone.png" in text


def test_the_table_agrees_with_the_score_and_with_predict(run):
    rows = list(csv.DictReader((run.run / "report.predictions.csv").read_text(encoding="utf-8").splitlines()))
    assert np.mean([row["label"] == row["predicted"] for row in rows]) == run.result.top1 == 11 / 15
    assert {row["label"] for row in rows} == {NAMES[0], "'=1+1", NAMES[2]}
    for row, prediction in zip(rows, run.predict([row["path"] for row in rows]), strict=True):
        for guess in prediction["top"]:
            assert float(row[f"p({guess['label']})"]) == pytest.approx(guess["probability"], abs=1e-4)


def test_the_model_file_alone_gives_the_curves(run):
    run.save("alone.safetensors")
    plainnet.evaluate("alone.safetensors", run.run.parent / "labels.csv", report="labels.html")
    assert "Training curves" in Path("labels.html").read_text(encoding="utf-8")
    assert sorted(path.name for path in Path().glob("labels*")) == ["labels.html", "labels.predictions.csv"]


def test_a_thousand_classes_stay_small(photos):
    model = untrained_model("vgg11_cifar", [*map(str, range(997)), "red", "green", "blue"])
    plainnet.evaluate(model, photos, report="report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert len(page) < 1_500_000 and page.count("<td") < 1000 and "Most often taken for" in page


@pytest.mark.skipif(BROWSER is None, reason="Chromium is not installed")
def test_a_browser_shows_names_as_text(run, tmp_path):
    quiet = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
    flags = ["--headless", "--disable-gpu", *quiet.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [BROWSER, *flags, "--window-size=1000,800", "--screenshot=page.png", "--dump-dom"]
    shown = subprocess.run(
        [*command, (run.run / "report.html").as_uri()], capture_output=True, timeout=90
    ).stdout.decode()
    assert "<title>vgg11_cifar: 73.3% on test</title>" in shown
    assert "<th>&lt;script&gt;document.title='run'&lt;/script&gt;</th><td>" in shown
    assert re.search(r'id="confusion".*?</table>', shown, re.DOTALL)[0].count("<td") == 9
    assert plainnet.read_image("page.png").std() > 10
