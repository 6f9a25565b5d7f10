"""Minimal pairs as the rest of patchstudy sees them: the `Kind` that a run uses, and what `study.patch` needs."""

from __future__ import annotations

import csv
from pathlib import Path
from typing import Any

import pandas as pd

from patchstudy.analysis.wording.phrases import listed

from ..errors import Refusal
from ..inputs.files import MAX_LARGE_BYTES, TextFile
from ..inputs.tables import column_name
from ..record.kind import STUDY_FILE, Gated, Kind, Stage
from ..record.stages import fits
from . import audit, check, deviations, measure, stages, today
from .design import SHIPPED, TABLE, Design, Study
from .plan import plan
from .table import causalgym
from .table.answers import IS_A_LIST
from .table.rows import COLUMNS
from .table.units import sentence_keys


def _read(path: Path) -> TextFile:
    """Read a table of pairs from a file, or from a folder in CausalGym's layout."""
    return causalgym.read(path) if path.is_dir() else TextFile.read(path, MAX_LARGE_BYTES)


def _implied(files: dict[str, TextFile]) -> dict[str, Any]:
    """The choices that the files make: the study file's precision, and `--text exact` for a CausalGym folder.

    CausalGym's code joins spans and labels as they are. A run keeps only their CSV, so it must record the rule.
    """
    choices: dict[str, Any] = {}
    if precision := Study.parse(files[STUDY_FILE]).precision:
        choices["precision"] = precision
    if isinstance(files[TABLE], causalgym.Table):
        choices["text"] = "exact"
    return choices


def table_of(rows: Any) -> TextFile:
    """Turn a notebook's DataFrame, or list of dicts, into a CSV table. Without families, each pair is its own."""
    try:
        frame = pd.DataFrame(rows, dtype=object)  # or else the answer 2 would become 2.0 beside 2.5
    except (TypeError, ValueError):
        raise Refusal("pairs= takes a table's path, a DataFrame, or a list with a dict for each pair.") from None
    names = [column_name(str(name)) for name in frame.columns]
    for name, (_, cells) in zip(names, frame.items(), strict=True):
        if name in COLUMNS and any(map(pd.api.types.is_list_like, cells)):
            raise Refusal(f"A pair's {name} {IS_A_LIST}.")
    if "family" not in names:
        frame = frame.assign(family=range(len(frame)))
    return TextFile(Path("pairs"), frame.to_csv(index=False, quoting=csv.QUOTE_ALL).encode())


def patch(design: Design) -> Stage[Design]:
    """The stage for `study.patch`, which patches the design's sites in every pair of the table."""
    disclosed = [*deviations.choices(design), *deviations.copies(design)]
    return stages.at_sites(design, "Patch", "all", "exploratory", disclosed)


def about_to_use_up(design: Design, is_a_file: bool) -> list[str]:
    """A warning, if `patch` would score families that the table holds back for confirmation.

    A table holds them back by its `split` column. A file also does by its default split, which a run on it would use.
    """
    held_back = list(dict.fromkeys(pair.family for pair in design.side("confirmation") if pair.split or is_a_file))
    if not held_back:
        return []
    return [
        f"Warning: this uses up {len(held_back)} families that the table holds back for confirmation "
        f"({listed(held_back)}). A later confirmation of them on this model will be exploratory. To keep them, "
        "interrupt now, and pass only the development pairs, or use `explore`."
    ]


def _what_is_patched(design: Design, _blocks: int | None) -> list[object]:
    """The sites' names, followed by any subspace of them, as JSON."""
    patched: list[object] = [str(site) for site in design.sites]
    if design.sites and design.subspace:
        patched.append(fits.request(design.subspace))
    return patched


PAIRS = Kind(
    name="pairs",
    shipped=SHIPPED,
    materials=(TABLE,),
    parse=Design.parse,
    align=check.align,
    first=Stage("development", measure.development, "gate"),
    optional=("chat", "construction", "precision", "text"),
    read=_read,
    implied=_implied,
    noise_sample=measure.noise_sample,
    gated=Gated(
        families=lambda design, side: design.families(design.side(side)),
        site=_what_is_patched,
        families_with=Design.families_with,
        plan=plan,
        keep_sides=Design.keep_sides,
        warnings=lambda _: [],
        confirmation=stages.confirmation,
        exploration=stages.exploration,
        map=stages.patch_map,
        with_subspace=Design.with_subspace,
        at_sites=Design.at_sites,
        unplanned=deviations.unplanned,
        is_studentised=lambda design: "interval" in design.interval_attrs,
        reading_today=today.changes_under_current_rules,
    ),
    sentences=lambda design: sentence_keys(design.side("confirmation")),
    marker="sites",
    show=check.show,
    is_protocol=False,
    deviations=deviations.of,
    audit=audit.against_design,
    laptop="  --model openai-community/gpt2\n  --model HuggingFaceTB/SmolLM2-135M",
)
