"""The docs' example of a new edit, run as it stands."""

import runpy

from patchstudy.traces import kernel
from support import recipe


def test_the_docs_example_of_an_edit_agrees_with_hooks(hold_to_hooks, monkeypatch, tmp_path):
    monkeypatch.setattr(kernel, "FORMULAS", dict(kernel.FORMULAS))  # the example adds its row to this copy
    script = tmp_path / "example.py"
    script.write_text(recipe("Add an edit"), encoding="utf-8")
    scale = runpy.run_path(str(script))["Scale"]
    hold_to_hooks([scale(0.5), scale(-2)], lambda change, states: change.factor * states)
