"""A function for each command. Its flags are keyword arguments, and `**options` are those that every stage has.

`latest` has no effect, since every run that starts or continues becomes the latest.
"""

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd
import xarray as xr
from pydantic import Field, NonNegativeInt, PositiveInt

from patchstudy.analysis import Run, word_table
from patchstudy.analysis.runs.links import LATEST
from patchstudy.analysis.wording.parts import ONE_COLUMN, TWO_COLUMNS

from .. import progress
from ..address.kind import ADDRESS
from ..errors import Refusal
from ..kinds import KINDS, kind_for, kind_of
from ..measure import loading
from ..measure.models import LoadedModel, Model
from ..pairs import kind as minimal_pairs
from ..pairs.design import BUILT_IN, TABLE
from ..pairs.kind import PAIRS
from ..record.evidence import lineage
from ..record.folder import older
from ..record.stages import audit as auditing
from ..record.stages import check as checking
from ..record.stages import driver, gated, preregistration, start
from ..record.stages import panel as panels
from ..surprisal import kind as surprisal
from ..surprisal.items import COLUMN_FLAGS
from ..v4.kind import V4
from . import calls, lookup, outputs
from .calls import Findings, Place, path, public, several

AnyRun = Run | Place
Inches = Annotated[float, Field(ge=2.8, le=20)]
Window = Annotated[int, Field(ge=2)]
Method = Literal["mean", "das", "none"]
Text = Literal["exact", "words"]
COMPARISON = Path("comparison")


@public
def load_model(
    model: Any,
    tokenizer: Any = None,
    *,
    device: str | None = None,
    device_map: str | None = None,
    max_memory: str | Sequence[str] | None = None,
) -> LoadedModel:
    """Load weights once, for any `model=`: a hub id[@revision], a folder, or a transformers model and its tokenizer.

    While you hold the result, every stage on that model uses it. Your own model is shared, and left as it was.
    """
    if isinstance(model, str | Path):
        options = calls.options({"device": device, "device_map": device_map, "max_memory": max_memory})
        return loading.load(str(model), options)
    if device or device_map or max_memory:
        raise Refusal("A model that you have loaded stays where it is. Move it yourself, before load_model.")
    return loading.borrow(*model) if calls.is_module_and_tokenizer(model) else loading.borrow(model, tokenizer)


@public
def check(
    run: AnyRun | None = None,
    *,
    model: Any = None,
    study: Place | None = None,
    families: Place | None = None,
    demonstrations: Place | None = None,
    facts: Place | None = None,
    wordings: Place | None = None,
    pairs: Place | None = None,
    construction: str | Sequence[str] | None = None,
    chat: bool | None = None,
    text: Text | None = None,
    **options: Any,
) -> Findings:
    """Show the prompts, their alignment, the memory needed and the stamp to expect, without weights."""
    files = lookup.gated_files(families, demonstrations, pairs) | {"facts.csv": facts, "wordings.txt": wordings}
    request = lookup.request(run, model, study, options, files, lookup.gated_choices(chat, construction, text))
    kind = lookup.existing(request) or kind_for(request.study, ADDRESS if facts or wordings else PAIRS if pairs else V4)
    return Findings(checking.check(kind, request))


@public
def register(
    run: AnyRun | None = None,
    *,
    model: Any = None,
    study: Place | None = None,
    families: Place | None = None,
    demonstrations: Place | None = None,
    pairs: Place | None = None,
    construction: str | Sequence[str] | None = None,
    chat: bool | None = None,
    text: Text | None = None,
    latest: bool = False,
    **options: Any,
) -> Run:
    """Freeze a study with no inference, and write its preregistration.md. `dev_gate(run)` goes on from there."""
    files = lookup.gated_files(families, demonstrations, pairs)
    request = lookup.request(run, model, study, options, files, lookup.gated_choices(chat, construction, text))
    return preregistration.register(start.look_up(lookup.with_a_gate(request), request))


@public
def dev_gate(
    run: AnyRun | None = None,
    *,
    model: Any = None,
    study: Place | None = None,
    families: Place | None = None,
    demonstrations: Place | None = None,
    pairs: Place | None = None,
    construction: str | Sequence[str] | None = None,
    chat: bool | None = None,
    text: Text | None = None,
    latest: bool = False,
    **options: Any,
) -> Run:
    """Freeze a study, and gate each model on its development families. A failed gate is a result, not an error."""
    files = lookup.gated_files(families, demonstrations, pairs)
    request = lookup.request(run, model, study, options, files, lookup.gated_choices(chat, construction, text))
    return driver.first_stage(start.begin(lookup.with_a_gate(request), request))


@public
def panel(
    run: Place | None = None,
    *,
    model: Any = None,
    study: Place | None = None,
    families: Place | None = None,
    demonstrations: Place | None = None,
    pairs: Place | None = None,
    construction: str | Sequence[str] | None = None,
    chat: bool | None = None,
    text: Text | None = None,
    map: bool = False,
    register_only: bool = False,
    out: Place = COMPARISON,
    **options: Any,
) -> list[Run]:
    """Register a run for each model; then gate each, confirm those that pass, and compare them all in `out`."""
    files, out = lookup.gated_files(families, demonstrations, pairs), outputs.for_comparison(path(out))
    request = lookup.request(run, model, study, options, files, lookup.gated_choices(chat, construction, text))
    kind = lookup.with_a_gate(request)
    requests = panels.register(kind, request)
    runs = [each.run for each in requests if each.run]
    if not register_only:
        for each in requests:
            panels.carry_out(kind, each, map)
        progress.note(f"Wrote {compare(runs, out=out)}")
    return [Run(each) for each in runs]


@public
def confirm(
    run: AnyRun | None = None,
    *,
    site: str | Sequence[str] | None = None,
    subspace: Method | None = None,
    rank: int | None = None,
    fit_on: str | None = None,
    seed: int | None = None,
    fit_only: bool = False,
    model: Any = None,
    study: Place | None = None,
    families: Place | None = None,
    demonstrations: Place | None = None,
    pairs: Place | None = None,
    **options: Any,
) -> Run:
    """Patch the confirmation families, after a passed gate. A model, study or materials must be the gate's."""
    request = lookup.request(run, model, study, options, lookup.gated_files(families, demonstrations, pairs))
    return gated.confirm(lookup.reopen(request), several(site), lookup.subspace(subspace, rank, fit_on, seed), fit_only)


@public
def explore(
    run: AnyRun | None = None,
    *,
    site: str | Sequence[str] | None = None,
    subspace: Method | None = None,
    rank: int | None = None,
    fit_on: str | None = None,
    seed: int | None = None,
    model: Any = None,
    study: Place | None = None,
    **options: Any,
) -> Run:
    """Patch the development families, whatever the gate said. Exploratory."""
    opened = lookup.reopen(lookup.request(run, model, study, options))
    return gated.explore(opened, several(site), lookup.subspace(subspace, rank, fit_on, seed))


@public
def map_sites(
    run: AnyRun | None = None,
    *,
    region: str | Sequence[str] | None = None,
    component: Literal["residual", "attention", "mlp", "head"] = "residual",
    controls: bool = False,
    subspace: Method | None = None,
    rank: int | None = None,
    fit_on: str | None = None,
    seed: int | None = None,
    model: Any = None,
    study: Place | None = None,
    **options: Any,
) -> Run:
    """Patch the development families at every block and region. Exploratory. The map is `run[run.current]`."""
    opened = lookup.reopen(lookup.request(run, model, study, options))
    within = lookup.subspace(subspace, rank, fit_on, seed)
    return gated.map_sites(opened, within, regions=several(region), controls=controls, component=component)


@public
def patch(
    model: Any,
    pairs: Any,
    sites: str | Sequence[str],
    *,
    subspace: Method | None = None,
    rank: int | None = None,
    fit_on: str | None = None,
    seed: int | None = None,
    construction: str | Sequence[str] | None = None,
    chat: bool | None = None,
    text: Text | None = None,
    **options: Any,
) -> xr.Dataset:
    """Patch these sites together in every pair, with controls. Exploratory: no score is saved.

    `pairs` is a table's path, a CausalGym folder, a DataFrame, or a list with a dict for each pair. The ledger notes
    which families it scores, so that those can no longer confirm a study on this model.
    """
    request = calls.request(None, model, None, options, choices=lookup.gated_choices(chat, construction, text))
    if len(request.models) != 1:
        raise Refusal("patch takes one model: a hub id, a folder, or what load_model gave.")
    table = PAIRS.read(path(pairs)) if isinstance(pairs, str | os.PathLike) else minimal_pairs.table_of(pairs)
    choices = PAIRS.settled(PAIRS.implied({TABLE: table}) | request.choices)
    design = PAIRS.parse(PAIRS.gather() | {TABLE: table}, choices).at_sites(several(sites))
    design = design.within(lookup.subspace(subspace, rank, fit_on, seed))
    stage = minimal_pairs.patch(design)
    for warning in minimal_pairs.about_to_use_up(design, is_a_file=isinstance(pairs, str | os.PathLike)):
        progress.note(warning)
    return driver.unrecorded(PAIRS, design, stage, Model.named(request.models[0]), request.options)


@public
def run_address(
    run: AnyRun | None = None,
    *,
    model: Any = None,
    study: Place | None = None,
    facts: Place | None = None,
    wordings: Place | None = None,
    continent: bool | None = None,
    entity_splice: bool | None = None,
    latest: bool = False,
    **options: Any,
) -> Run:
    """Run ADDRESS-BUILD-1: transplants and readers at every block."""
    files = {"facts.csv": facts, "wordings.txt": wordings}
    choices = {"continent": continent, "entity_splice": entity_splice}
    request = lookup.request(run, model, study, options, files, choices)
    return driver.first_stage(start.begin(lookup.as_written(ADDRESS, request), request))


@public
def run_surprisal(
    run: AnyRun | None = None,
    *,
    model: Any = None,
    items: Place | None = None,
    leading_space: bool | None = None,
    bos: bool | None = None,
    ambiguous: str | None = None,
    unambiguous: str | None = None,
    critical_region: int | str | None = None,
    patch: NonNegativeInt | Sequence[NonNegativeInt] | None = None,
    map: bool = False,
    words_before: PositiveInt | Sequence[PositiveInt] | None = None,
    lines: bool | None = None,
    sentence_column: str | Sequence[str] | None = None,
    word_column: str | None = None,
    group_column: str | Sequence[str] | None = None,
    region_column: str | Sequence[str] | None = None,
    window: Window | None = None,
    stride: PositiveInt | None = None,
    text: Text | None = None,
    latest: bool = False,
    **options: Any,
) -> Run:
    """Score texts word by word on each model, with any costs, regions or accuracy. `patch` or `map` adds patches."""
    choices = {
        "bos": bos,
        "leading_space": leading_space,
        "ambiguous": ambiguous,
        "unambiguous": unambiguous,
        "critical_region": int(str(critical_region)) if str(critical_region).isdecimal() else critical_region,
        "lines": lines,
        "window": window,
        "stride": stride,
        "text": text,
    }
    columns = zip(COLUMN_FLAGS, (sentence_column, word_column, group_column, region_column), strict=True)
    choices = surprisal.with_layout(
        path(items) if items else None, choices | {flag: several(names) or None for flag, names in columns}
    )
    later = surprisal.patches(several(patch), map, several(words_before))
    request = calls.request(run, model, None, options, {"items": items}, choices)
    opened = start.begin(surprisal.SURPRISAL, request, later)
    found = driver.first_stage(opened)
    for stage, each in itertools.product(later, opened.ladder):
        found = driver.drive(opened, stage, each)
    return found


@public
def word_surprisal(
    model: Any,
    sentences: str | Iterable[str],
    *,
    leading_space: bool = False,
    bos: bool = True,
    window: Window | None = None,
    stride: PositiveInt | None = None,
    text: Text | None = None,
    bits: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """The word table of these sentences or passages, on one model or each of several. Nothing is saved."""
    choices = {"bos": bos, "leading_space": leading_space, "window": window, "stride": stride, "text": text}
    request = calls.request(None, model, None, options, choices=choices)
    design = surprisal.of_sentences([sentences] if isinstance(sentences, str) else [*sentences], request.choices)
    if not (models := [Model.named(each) for each in request.models]):
        raise Refusal("word_surprisal needs a model: a hub id, a folder, or what load_model gave.")
    found = [
        driver.unrecorded(surprisal.SURPRISAL, design, surprisal.SURPRISAL.first, each, request.options)
        for each in start.told_apart(models)
    ]
    return pd.concat([word_table(own, bits=bits) for own in found], ignore_index=True)


@public
def init(folder: Place, *, study: Literal["v4", "address", "pairs", "agreement", "ioi"] = "v4") -> Path:
    """Write an editable copy of a built-in study, with its materials. Gives the folder, for `study=`."""
    files = KINDS[study].gather() if study in KINDS else PAIRS.gather(BUILT_IN[study])
    return outputs.write_study(path(folder), {name: file.data for name, file in files.items()})


@public
def amend(run: AnyRun, folder: Place, reason: str) -> Path:
    """Fork a run's study for editing, keeping its lineage. Gives the folder, for `study=`."""
    parent = lookup.folder(run)
    if not (kind := kind_of(parent)).marker:
        raise Refusal(f"A {kind.name} run has no study file to amend. Start a new run.")
    return outputs.write_study(path(folder), lineage.fork(kind, parent.undamaged(kind), path(folder), reason))


@public
def report(run: AnyRun = LATEST, *, out: Place | None = None) -> Path:
    """Write a run's report.html in its folder, or in the folder or .html file `out`. Gives its path."""
    folder = lookup.folder(run)
    kind, out = kind_of(folder), folder.path if out is None else path(out)
    return outputs.report(folder, out, folder.problems(kind), older.for_a_report(kind, folder))


@public
def audit(run: AnyRun = LATEST) -> Findings:
    """Recompute a run from its raw scores, and check its hashes and order. Raises Refusal if anything is amiss."""
    folder = lookup.folder(run)
    return Findings(auditing.audit(kind_of(folder), folder))


@public
def export(
    run: AnyRun = LATEST,
    *,
    out: Place | None = None,
    figures: Literal["pdf", "svg"] = "pdf",
    column_width: Inches = ONE_COLUMN,
    text_width: Inches = TWO_COLUMNS,
    bits: bool = False,
) -> list[Path]:
    """Write results.md and methods.md, tables as CSV, LaTeX and Markdown, and figures. Gives their paths."""
    folder = lookup.folder(run)
    out = path(out) if out else folder.path / "export"
    damage, outdated = folder.problems(kind_of(folder)), older.for_a_report(kind_of(folder), folder)
    return outputs.export(folder, out, figures, (column_width, text_width), damage, outdated, bits)


@public
def compare(runs: Sequence[AnyRun], *, out: Place = COMPARISON) -> Path:
    """Set runs of one study side by side, in report.html, combined.nc and figures in `out`. Gives the page's path."""
    folders = [*{folder.path.resolve(): folder for folder in map(lookup.folder, runs)}.values()]
    panels.require_comparable(folders, kind_of)
    return outputs.compare(folders, outputs.for_comparison(path(out)))


@public
def power(
    run: AnyRun | None = None,
    *,
    values: Any = None,
    effect: float | None = None,
    contrast: str | None = None,
    estimate: str = "cross",
    power: float = 0.8,
    accuracy: float | None = None,
    families: PositiveInt | None = None,
) -> Findings:
    """Give the families needed for an effect, from a pilot run or its `values`, or the chance of passing the gate."""
    pilot, lines = None if run is None else Run(path(run)), []
    if accuracy is not None:
        lines.append(outputs.gate_chance(pilot, accuracy, families))
    if accuracy is None or values is not None or effect is not None:
        lines += outputs.families_needed(pilot, values, contrast, estimate, effect, power)
    return Findings(lines)
