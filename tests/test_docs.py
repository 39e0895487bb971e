"""The README, the manual and the notebooks run as they are written."""

import importlib
import re
import runpy

import nbformat
import pytest
from nbclient import NotebookClient

import ouidecay_jax as od
from support import ROOT

PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in p.read_text()
]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def run_examples(page):
    namespace = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, page.name, "exec"), namespace)
    return namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = run_examples(page)["opt_state"]
    assert od.metrics(state)["ouidecay/refreshes"] > 0


def test_the_api_page_names_everything_public():
    names = [*od.__all__]
    for adapter in ("linen", "nnx", "equinox"):
        module = importlib.import_module(f"ouidecay_jax.{adapter}")
        names += [f"{adapter}.{name}" for name in module.__all__]
    lines = (ROOT / "docs/api.md").read_text().splitlines()
    assert [name for name in names if f"::: ouidecay_jax.{name}" not in lines] == []


def test_the_tables_match_their_result_files():
    render_page = runpy.run_path(str(ROOT / "docs/update_tables.py"))["render_page"]
    pages = [text for page in ROOT.glob("docs/*.md") if "<!-- table" in (text := page.read_text())]
    assert pages
    for text in pages:
        assert render_page(text) == text, "Run `python docs/update_tables.py`."


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_a_notebook_is_stored_clean_and_draws_its_pictures(path, monkeypatch):
    notebook, first = (nbformat.read(each, as_version=4) for each in (path, NOTEBOOKS[0]))
    assert not any(cell.get("outputs") for cell in notebook.cells)
    assert notebook.cells[1].source == first.cells[1].source, "All install from the same source."
    monkeypatch.delenv("MPLBACKEND")
    NotebookClient(notebook).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
