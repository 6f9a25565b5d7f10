"""Minimal pairs as the rest of patchstudy sees them: the `Kind` that a run uses, and what `study.patch` needs."""

from __future__ import annotations

import csv
import json
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from patchstudy.analysis.pairs.tasks import CONDITIONS, ROLES
from patchstudy.analysis.spec.tests import Circuit
from patchstudy.analysis.wording.phrases import listed

from ..errors import Refusal
from ..inputs import keys
from ..inputs.files import MAX_LARGE_BYTES, TextFile
from ..inputs.tables import column_name
from ..record.kind import STUDY_FILE, Gated, Kind, Row, Stage
from . import map_stages, measure, stages
from .design import SHIPPED, TABLE, Design
from .review import audit, check, deviations, today
from .review.plan import plan
from .settings import Plan, named_files
from .table import causalgym, published
from .table.converted import Converted
from .table.units import prompts_key, sentence_keys


def _read(path: Path) -> TextFile:
    """Read a table of pairs from a file, in our layout or a published one, or from a folder in CausalGym's."""
    return causalgym.read(path) if path.is_dir() else published.converted(TextFile.read(path, MAX_LARGE_BYTES))


def _implied(files: dict[str, TextFile]) -> dict[str, Any]:
    """The choices that the files make: the study file's, and how a published table is read.

    A run keeps only that table's CSV, so it must record that the text is exact, and any one direction.
    """
    choices: dict[str, Any] = {}
    study, table = Plan.of(files[STUDY_FILE], files), files[TABLE]
    if study.precision:
        choices["precision"] = study.precision
    if study.bos is not None:
        choices["bos"] = study.bos
    if isinstance(table, Converted) or study.text:
        choices["text"] = study.text or "exact"
    if direction := study.direction or (isinstance(table, Converted) and table.direction):
        choices["direction"] = direction
    return choices


def table_of(rows: Any) -> TextFile:
    """Turn a notebook's DataFrame, or list of dicts, into a CSV table. Without families, each pair is its own."""
    try:
        frame = pd.DataFrame(rows, dtype=object)  # or else the answer 2 would become 2.0 beside 2.5
    except (TypeError, ValueError):
        raise Refusal("pairs= takes a table's path, a DataFrame, or a list with a dict for each pair.") from None
    # A named index may hold its families, which would otherwise be lost.
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame.columns])
    names = [column_name(str(name)) for name in frame.columns]
    for index, name in enumerate(names):
        cells = frame.iloc[:, index]
        if "answer" in name or name.endswith("_idx"):
            frame.isetitem(index, cells.map(partial(_as_a_cell, are_ids=name.endswith("_idx"))))
        elif name in ("family", "base", "source") and any(map(pd.api.types.is_list_like, cells)):
            raise Refusal(f"A pair's {name} is a list. Give each pair a row of its own.")
    if "family" not in names and "base" in names:
        frame = frame.assign(family=range(len(frame)))
    return published.converted(TextFile(Path("pairs"), frame.to_csv(index=False, quoting=csv.QUOTE_ALL).encode()))


def _as_a_cell(answer: Any, are_ids: bool) -> Any:
    """A set of answers as a table's cell holds it. Any other value is given back."""
    if not pd.api.types.is_list_like(answer):
        return answer
    members = [str(member) for member in (sorted(answer) if isinstance(answer, set | frozenset) else answer)]
    return "|".join(members) if are_ids else json.dumps(members)


def patch(design: Design) -> Stage[Design]:
    """The stage for `study.patch`, which patches the design's sites in every pair of the table."""
    if any(isinstance(test, Circuit) and test.is_found for test in design.tests.values()):
        raise Refusal(
            "A circuit's size needs the scores of `find_circuit`, and so a run. Give circuit= a file or units."
        )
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
    """Each test's sites, and any other edit or subspace, as JSON. It is empty until a confirmation is planned."""
    if design.is_about_behaviour:
        return ["no patch"]
    patched: list[object] = []
    for test in design.tests.values():
        if test.is_named:
            patched += map(str, () if isinstance(test, Circuit) else test.named_sites)
            patched += [value for key, value in test.request.items() if key != "sites"]
    if patched and design.directions != design.gated_directions:
        patched.append(design.direction_request)
    return patched


def _recipients(design: Design, stage: str, request: dict[str, Any]) -> dict[str, list[str]]:
    """The prompts that a stage patches, by family."""
    is_about_behaviour = stage == "confirmation" and not any(map(request.get, ("sites", "tests", "circuit")))
    if stage in ("development", "means") or is_about_behaviour:
        return {}
    return design.prompt_keys([ROLES[request["direction"]][1]] if "direction" in request else CONDITIONS)


def _rows(design: Design) -> dict[str, Row]:
    """The table's rows, each under a key of its prompts and answers."""
    return {
        keys.digest([prompts_key(pair), sorted(map(str, pair.answers.values()))]): Row(pair.family, pair.row)
        for pair in design.pairs
    }


PAIRS = Kind(
    name="pairs",
    shipped=SHIPPED,
    materials=(TABLE,),
    parse=Design.parse,
    align=check.align,
    first=Stage("development", measure.development, "gate"),
    optional=("bos", "chat", "construction", "direction", "precision", "text"),
    read=_read,
    named_files=named_files,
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
        map=map_stages.stage,
        circuit=stages.circuit,
        with_flags=lambda design, flags, searched: design.with_flags(flags, searched).frozen(),
        without_tests=Design.without_tests,
        as_requested=Design.as_requested,
        unplanned=deviations.unplanned,
        reads_margins=lambda design: any(test.read.is_a_margin for test in design.reads.values()),
        rows=_rows,
        is_studentised=lambda design: design.interval_rule.is_studentised,
    ),
    prompts=Design.prompt_keys,
    recipients=_recipients,
    sentences=lambda design: sentence_keys(design.side("confirmation")),
    marker="sites",
    show=check.show,
    is_protocol=False,
    deviations=deviations.of,
    audit=audit.against_design,
    reading_today=today.changes,
    code=lambda design: design.code,
    laptop="  --model openai-community/gpt2\n  --model HuggingFaceTB/SmolLM2-135M",
)
