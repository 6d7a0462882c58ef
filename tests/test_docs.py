import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, {})
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if heading else [""]
        assert heading in [title.lower().replace("`", "").replace(" ", "-") for title in titles]


def test_the_demo_shows_predictions(monkeypatch, capsys):
    from plainnet import train

    monkeypatch.setattr("plainnet.train", lambda data: train(data, epochs=3, width=0.25), raising=False)
    runpy.run_path(str(ROOT / "examples" / "digits.py"))
    guesses, truths = capsys.readouterr().out.splitlines()[-2:]
    assert re.findall(r"(\d) \(", guesses) == re.findall(r"truth: (\d)", truths) != []
