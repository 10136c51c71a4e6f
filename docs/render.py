"""Run the code of these pages, and put in what it prints and draws: python render.py PAGE ...

A `text` block right after a Python block gets its output, and an image after those its figure.
"""

import contextlib
import io
import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

EXAMPLE = re.compile(
    r"```python\n(?P<code>.*?)```\n(?P<output>\n```text\n.*?```\n)?"
    r"(?P<image>\n!\[[^\]]*\]\((?P<file>[^)]+)\)\n)?",
    re.DOTALL,
)


def render(page):
    variables = {"__name__": "manual"}

    def run(example):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(example["code"], variables)
        if example["file"]:
            plt.savefig(page.parent / example["file"], dpi=90)
        plt.close("all")
        output = f"\n```text\n{printed.getvalue()}```\n" if example["output"] else ""
        return f"```python\n{example['code']}```\n{output}{example['image'] or ''}"

    page.write_text(EXAMPLE.sub(run, page.read_text()))


for name in sys.argv[1:]:
    render(Path(name))
