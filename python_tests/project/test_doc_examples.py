"""Runs the Python examples of each page in order, and follows its links."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from process_groups import LOOPBACK

from vqcore.dialogue import settings as dialogue
from vqcore.sentences import presets as sentences

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
AS_TORCHRUN = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "RANK": "0", "WORLD_SIZE": "1"}


def examples(page):
    """Each keeps its line numbers, for the traceback."""
    text = page.read_text(encoding="utf-8")
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in (AS_TORCHRUN | LOOPBACK).items():
        monkeypatch.setenv(name, value)
    for presets, shorter in [
        (sentences.PRESETS, {"max_sentences": 200, "prior_epochs": 1}),
        (dialogue.PRESETS, {"max_pairs": 200}),
    ]:
        monkeypatch.setitem(presets, "quick", replace(presets["quick"], epochs=1, **shorter))
    names = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, page, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8"))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
