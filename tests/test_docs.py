"""Each page's Python examples run and its links lead somewhere. Each public name has an example."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

from bifurdgl.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# What a page leaves to the reader's own program.
GIVEN = {
    "cuda.md": """
import torch, bifurdgl
from torch.nn.functional import cross_entropy
graph, feat, labels = torch.randint(9, (2, 30)), torch.randn(9, 4), torch.randint(4, (9,))
model = bifurdgl.nn.PolyStack(4, 2)
"""
}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def save_a_model():
    nodes = range(20)
    Path("edges.csv").write_text("".join(f"{i},{(i + 2) % 20}\n" for i in nodes))
    Path("nodes.csv").write_text("id,size,label\n" + "".join(f"{i},{i},{i % 2}\n" for i in nodes))
    command = "train edges.csv --nodes nodes.csv --layers 2 --epochs 1 --save model.pt"
    assert main(command.split()) == 0


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    code = "\n".join([GIVEN.get(page.name, ""), *examples(page)])
    if "import dgl" in code:
        pytest.importorskip("dgl")
    monkeypatch.chdir(tmp_path)
    if "load_checkpoint" in code:
        save_a_model()
    exec(compile(code, page.name, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "part",
    ["", ".nn", ".filters", ".init", ".spectrum", ".theory", ".reference", ".train", ".datasets"],
)
def test_every_export_has_an_example(part):
    module = importlib.import_module("bifurdgl" + part)
    defined_here = [
        name
        for name, item in vars(module).items()
        if not name.startswith("_") and getattr(item, "__module__", None) == module.__name__
    ]
    items = {name: getattr(module, name) for name in getattr(module, "__all__", defined_here)}
    docstrings = {name: item.__doc__ or "" for name, item in items.items() if callable(item)}
    assert docstrings
    parser = doctest.DocTestParser()
    assert [name for name, text in docstrings.items() if not parser.get_examples(text)] == []
