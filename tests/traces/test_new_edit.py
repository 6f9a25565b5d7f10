"""The docs' example of a new edit, run as it stands."""

import re
import runpy

from patchstudy.traces import kernel
from support import ROOT


def example():
    """The one Python block under the heading, on whichever page has it."""
    pages = "\n## \n".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    [section] = re.findall(r"^## Add an edit\n(.*?)(?=^## |\Z)", pages, re.DOTALL | re.MULTILINE)
    [block] = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    return block


def test_the_docs_example_of_an_edit_agrees_with_hooks(hold_to_hooks, monkeypatch, tmp_path):
    monkeypatch.setattr(kernel, "FORMULAS", dict(kernel.FORMULAS))  # the example adds its row to this copy
    script = tmp_path / "example.py"
    script.write_text(example(), encoding="utf-8")
    scale = runpy.run_path(str(script))["Scale"]
    hold_to_hooks([scale(0.5), scale(-2)], lambda change, states: change.factor * states)
