"""How today's weights, units and intervals read a confirmation that keeps those of format 2."""

from __future__ import annotations

from dataclasses import replace

import xarray as xr

from patchstudy.analysis.deviations import Deviation, note, warning
from patchstudy.analysis.pairs.effects import OVERALL
from patchstudy.analysis.pairs.hypotheses import sample
from patchstudy.analysis.runs.registration import FORMAT_VERSION
from patchstudy.analysis.stats import hypotheses
from patchstudy.analysis.wording.phrases import amount

from ..datasets import with_effects
from ..design import Design


def changes_under_current_rules(design: Design, stored: xr.Dataset) -> list[Deviation]:
    """Analyse a stored confirmation again by today's rules, and say what would change.

    A contrast's size or a verdict gets a warning. The overall effect's interval alone gets a note.
    """
    if "dose" in stored.dims:  # its hypotheses predate doses, and name none
        stored = stored.isel(dose=0, drop=True)
    scores = stored.drop_dims(["estimate", "contrast", "hypothesis", "family_name"], errors="ignore")
    today = with_effects(replace(design, format_version=FORMAT_VERSION), scores)
    today = hypotheses.with_verdicts(today, design.study.stated, sample)
    opening = "this run keeps the weights and the test that it was frozen with. By today's rules"
    lines = []
    for contrast in stored["contrast"].values:
        old = stored.sel(contrast=contrast, estimate="cross")
        new = today.sel(contrast=contrast, estimate="cross")
        said = f"{opening} the contrast {contrast} is {amount(new, first=True)}, over {new['families'].item()} families"
        if abs(new["effect_mean"] - old["effect_mean"]) > 1e-9:
            lines.append(warning(said))
        elif contrast == OVERALL and amount(new) != amount(old):
            lines.append(note(said[0].upper() + said[1:]))
    for name in design.study.hypotheses:
        new = today.sel(hypothesis=name)
        verdict = new["verdict"].item()
        if verdict != stored["verdict"].sel(hypothesis=name).item():
            lines.append(warning(f"{opening} the verdict on “{name}” is {verdict}: {amount(new, 'hypothesis')}"))
    return lines
