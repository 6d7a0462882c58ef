import re
import runpy
import shlex
from pathlib import Path

import pytest
from PIL import Image
from samples import make_images, skip_unless_it_can_export, untrained_model, write_folders

from plainnet.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page):
    skip_unless_it_can_export(page.name)
    text = page.read_text(encoding="utf-8")
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, {})
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if heading else [""]
        assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("pages", ["../README export", "cifar", "own-images report", "features", "data splits"])
def test_the_tutorials_commands_run(pages):
    """On small stand-ins. A folder or file of the user's comes before a public name."""
    skip_unless_it_can_export(pages)
    images, labels = make_images(30)
    for folder in ("cifar10", "my-images", "new-images", "photos", "tiles"):
        write_folders(Path(folder), images, labels)
    for photo in ("photo.jpg", "new-images/odd.jpg"):
        Image.fromarray(images[0]).save(photo)
    untrained_model("vgg16", ("tiger cat", "dog"), width=0.125, dense=(16, 16), size=32).save("vgg16")
    briefly = ["--epochs", "1", "--width", "0.125", "--train-images", "9"]
    shortened = {"train": briefly, "compare": [*briefly, "--seeds", "1"]}
    for page in pages.split():
        text = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text("utf-8"), re.DOTALL))
        commands = [shlex.split(line, comments=True) for line in re.findall(r"^plainnet (.*)", text, re.MULTILINE)]
        assert commands
        for command in commands:
            assert app([*command, *shortened.get(command[0], [])], standalone_mode=False) is None


def test_the_demo_shows_predictions(monkeypatch, capsys):
    from plainnet import train

    monkeypatch.setattr("plainnet.train", lambda data: train(data, epochs=3, width=0.25), raising=False)
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_module("digits")
    guesses, truths = capsys.readouterr().out.splitlines()[-2:]
    assert re.findall(r"(\d) \(", guesses) == re.findall(r"truth: (\d)", truths) != []
