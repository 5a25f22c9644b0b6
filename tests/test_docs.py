"""The examples in the manual run, and the public names are the documented ones."""

import re
from pathlib import Path

import pytest
from support import run_python

import halfcat as hc

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    """The blocks of a page are one program."""
    monkeypatch.chdir(tmp_path)
    run_python("\n".join(EXAMPLE.findall(page.read_text())))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([\w./-]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_public_names():
    assert set(hc.__all__) == {
        *("cat", "stack", "split", "chunk", "unstack", "contiguous", "pad_stack", "Buffer"),
        *("collate", "Collator", "Loader", "ArrayDataset", "Shards", "Ragged", "take"),
        *("enable", "warm_up", "explain", "options", "empty_cache", "ShapeError", "AxisError"),
    }
    assert all(callable(getattr(hc, name)) for name in hc.__all__)
    for name in ("caffe2", "distributed", "files", "math", "optim", "sparse"):
        assert getattr(hc, name).__name__ == f"halfcat.{name}"
