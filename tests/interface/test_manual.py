"""Every Python block in the README and the manual, the docstrings, and the short examples."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import jboot

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/pages/*.md")))
    if BLOCK.search(page.read_text())
]
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, capsys):
    exec("\n".join(BLOCK.findall(page.read_text())), {"__name__": "manual"})
    plt.close("all")
    assert not re.search(r"\bnan\b|^$\Z", capsys.readouterr().out.strip())


def test_docstring_examples():
    modules = [
        importlib.import_module(m.name) for m in pkgutil.walk_packages(jboot.__path__, "jboot.")
    ]
    results = [doctest.testmod(module, extraglobs={"__name__": "__main__"}) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("examples/gradients/*.py")), ids=lambda path: path.name
)
def test_gradient_examples_run(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert not re.search(r"\bnan\b|^$\Z", capsys.readouterr().out.strip())


@pytest.mark.filterwarnings("ignore")  # Jupyter's own
@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("examples/notebooks/*.ipynb")), ids=lambda path: path.name
)
def test_notebooks_run_and_draw(path):
    import nbclient
    import nbformat

    notebook = nbclient.execute(nbformat.read(path, 4), timeout=600)
    outputs = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert any("image/png" in output for output in outputs)
    assert any("text/html" in output for output in outputs)
