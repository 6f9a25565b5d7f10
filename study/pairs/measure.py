"""The gate's baselines, the patches at the sites, and the map. Scores are reduced as they come, so memory is flat."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import xarray as xr

from patchstudy.analysis import deviations
from patchstudy.analysis.cells import labelled
from patchstudy.analysis.pairs import effects
from patchstudy.analysis.pairs.effects import CONDITIONS, CONTROLS, DIRECTIONS, KINDS
from patchstudy.analysis.pairs.gate import gate as apply_gate
from patchstudy.analysis.subspaces import FOLD, PROJECTION
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.scores import Score
from patchstudy.traces.job.sites import Site

from ..measure import gate, sites
from ..measure.cells import Cells, Grid
from ..measure.fitted import Fitted
from ..measure.scorer import Scorer
from . import foregone, prompts, queries, subspace
from .datasets import framed, grid, site_tokens, with_effects
from .design import Design
from .prompts import Item
from .queries import PATCHED_TOKENS, Patches, in_jobs, reach_of, stem_of
from .table.marks import END

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_NOISE_PAIRS = 12
_BASELINE = "baseline log probability of the answer"


def development(design: Design, scorer: Scorer) -> xr.Dataset:
    """Score the development pairs unpatched, and apply the gate."""
    items = prompts.build(design, design.side("development"), scorer.checkpoint)
    groups = [Cells.join(map(queries.baselines, job)) for job in in_jobs(items, [END])]
    scores, rescored = gate.baselines(groups, scorer, stem_of(items, [END]))
    logp = grid(items, condition=CONDITIONS, candidate=CONDITIONS)
    logp.fill(_by_answer(scores))
    ties = grid(items, condition=CONDITIONS)
    ties.fill(rescored)
    dataset = xr.Dataset(
        {
            "baseline_logp": logp.array(_BASELINE, "nats"),
            "rescored": ties.array("a near tie, re-scored literally").astype(bool),
            "revision": labelled(
                xr.DataArray(scorer.model.source.revision), "hub commit, or hash of the model's folder"
            ),
        }
    )
    dataset = framed(design, items, dataset.expand_dims(model=[scorer.model.name]), scorer.model.name)
    dataset.attrs |= {"result": "pair_development", "title": "Development gate"}
    return dataset.assign(apply_gate(dataset))


def noise_sample(design: Design, checkpoint: Checkpoint) -> list[Query]:
    """The unpatched queries of some development pairs, taken evenly from the table."""
    pairs = design.side("development") or design.pairs  # `study.patch` may be given none
    chosen = pairs[:: math.ceil(len(pairs) / _NOISE_PAIRS)]
    return [query for item in prompts.build(design, chosen, checkpoint) for query in queries.baselines(item).values]


def at_sites(design: Design, scorer: Scorer, title: str, split: str, fitted: xr.Dataset | None = None) -> xr.Dataset:
    """Patch the design's sites together in each pair of `split`, and give the scores. `analysed` adds the effects.

    With `fitted`, which is the result of fitting subspaces, the patches stay within those.
    """
    outcome = design.outcome
    names = [str(site) for site in design.sites]
    regions = [site.region for site in design.sites]
    items = prompts.build(design, subspace.scored(design, split), scorer.checkpoint, design.sites)
    patches = _patches(design, KINDS, fitted)
    jobs = in_jobs(items, regions)
    groups = (Cells.join(map(patches.together, job)) for job in jobs)

    baseline = grid(items, condition=CONDITIONS, candidate=CONDITIONS)
    patched = grid(items, direction=DIRECTIONS, kind=KINDS, candidate=CONDITIONS)
    norm = grid(items, direction=DIRECTIONS, kind=KINDS, site=names)
    controls = grid(items, direction=DIRECTIONS, control=CONTROLS)
    transfers = grid(items, direction=DIRECTIONS, fitted_on=patches.fitted.fitted_on if patches.fitted else [])
    for scores in scorer.stream(groups, len(jobs), "Pairs, in groups", stem_of(items, regions)):
        baseline.fill(_by_answer(scores.having("condition")))
        patched.fill(_by_answer(scores.having("kind")))
        norm.fill(scores.having("kind").spread("site", lambda score: dict(zip(names, score.norms, strict=True))))
        changes = queries.changes(scores, outcome)
        controls.fill(changes.having("control"))
        transfers.fill(changes.having("fitted_on"))

    dataset = xr.Dataset(
        {
            "baseline_logp": baseline.array(_BASELINE, "nats"),
            "patched_logp": patched.array("patched log probability of the answer", "nats"),
            "patch_norm": norm.array("L2 norm of the state's change"),
            **site_tokens(items, "site", dict(zip(names, regions, strict=True)), scorer),
        },
        attrs={"result": "pair_patching", "title": title, "split": split, "sites": " + ".join(names)},
    )
    dataset.attrs |= deviations.as_attrs(foregone.warnings(design, items, scorer.checkpoint))
    if patches.fitted:
        projection = grid(items, condition=CONDITIONS, site=names)
        projection.fill(patches.fitted.projections(scorer, subspace.pairs_to_fit(items, patches.turned), design.sites))
        dataset = _with_subspace(dataset, items, patches, controls)
        long_name = f"{outcome.name}, with the subspace fitted on one construction or all"
        dataset[outcome.variable("transfer")] = transfers.array(long_name, outcome.units)
        dataset["projection"] = projection.array(PROJECTION)
    return framed(design, items, dataset, scorer.model.name)


def analysed(design: Design, scores: xr.Dataset) -> xr.Dataset:
    """What `at_sites` gave, with its effects and their intervals."""
    return with_effects(design, scores.assign(effects.from_scores(scores, design.outcome)))


def patch_map(
    design: Design,
    scorer: Scorer,
    regions: Sequence[str],
    kinds: Sequence[str],
    component: str,
    fitted: xr.Dataset | None = None,
) -> xr.Dataset:
    """Patch one component of each block in turn, at each region of the development pairs, and give the effects.

    The patched scores are too many to keep. With `fitted`, the patches stay within its subspaces.
    """
    outcome = design.outcome
    items = prompts.build(design, design.side("development"), scorer.checkpoint)
    items = [item for item in items if any(item.has_region(region) for region in regions)]
    places = sites.sweep(component, scorer.checkpoint)
    patches = _patches(design, kinds, fitted, transfers=False)

    axes = _axes_of(places)
    change = grid(items, direction=DIRECTIONS, kind=kinds, region=regions, **axes)
    controls = grid(items, direction=DIRECTIONS, control=CONTROLS if patches.fitted else [], region=regions, **axes)
    margin = grid(items, condition=CONDITIONS)
    baseline = grid(items, condition=CONDITIONS, candidate=CONDITIONS)
    for region in regions:
        for scores in _sweep(patches, scorer, items, region, places):
            margin.fill(queries.margins(scores))
            if not outcome.needs_only_odds:
                baseline.fill(_by_answer(scores.having("condition")))
            changes = queries.changes(scores, outcome)
            change.fill(changes.having("kind"))
            controls.fill(changes.having("control"))

    by_kind = change.array(outcome.long_name, outcome.units)
    variables = {outcome.name: by_kind.sel(kind="cross", drop=True), "margin": margin.array(effects.MARGIN, "nats")}
    if not outcome.needs_only_odds:  # the margins are then too little to give the share recovered
        variables["baseline_logp"] = baseline.array(_BASELINE, "nats")
    if len(kinds) > 1:
        variables[outcome.variable("control")] = by_kind.drop_sel(kind="cross")
    variables["foregone"] = foregone.in_a_map(items, regions, component, scorer.checkpoint, not patches.fitted)
    variables |= site_tokens(items, "region", {region: region for region in regions}, scorer)
    dataset = xr.Dataset(
        variables, attrs={"result": "pair_map", "title": "Map", "split": "development", "patched": component}
    )
    if patches.fitted:
        dataset = _with_subspace(dataset, items, patches, controls)
    return with_effects(design, framed(design, items, dataset, scorer.model.name))


def _by_answer(scores: Cells[Score]) -> Cells[float]:
    """Each score's log probability of each answer, along `candidate`."""
    return scores.spread("candidate", lambda score: score.totals)


def _axes_of(places: Cells[Site]) -> dict[str, list[Any]]:
    """The labels along each dimension of these places: `layer`, and `head` if they are heads."""
    axes: dict[str, list[Any]] = {}
    for labels, _ in places:
        for dim, label in labels.items():
            if label not in axes.setdefault(dim, []):
                axes[dim].append(label)
    return axes


def _sweep(
    patches: Patches, scorer: Scorer, items: list[Item], region: str, places: Cells[Site]
) -> Iterator[Cells[Score]]:
    """Patch one region at each place, in the pairs that mark it, and give each job's scores as it ends."""
    items = [item for item in items if item.has_region(region)]
    patches_per_row = 1
    # A block's heads can share a row of a forward. An identity patch must not, or it rounds unlike its baseline.
    if places.values[0].component == "head" and {"kind": "identity"} not in patches.variants:
        patches_per_row = _heads_per_row(items, region, scorer.checkpoint.heads)
    jobs = in_jobs(items, [region], patches_per_row)
    groups = (Cells.join(patches.one_by_one(item, region, places) for item in job) for job in jobs)
    return scorer.stream(groups, len(jobs), f"Pairs at {region}, in groups", stem_of(items, [region]), patches_per_row)


def _heads_per_row(items: list[Item], region: str, heads: int) -> int:
    """The largest divisor of `heads` at which every pair still fits in a job, or else 1."""
    room = PATCHED_TOKENS // max(reach_of(item, [region]) for item in items)
    divisors = [count for count in range(1, min(heads, room) + 1) if heads % count == 0]
    return max(divisors, default=1)


def _patches(design: Design, kinds: Sequence[str], fitted: xr.Dataset | None, transfers: bool = True) -> Patches:
    """These kinds of patch. A subspace adds its controls and, with `transfers`, a cross patch for each of its fits."""
    variants = [{"kind": kind} for kind in kinds]
    if fitted is None:
        return Patches(design, variants)
    variants += [{"control": name} for name in CONTROLS]
    if transfers:
        variants += [{"fitted_on": name} for name in fitted["fitted_on"].values.tolist()]
    return Patches(design, variants, Fitted(fitted), subspace.reversed_pair_numbers(design))


def _with_subspace(dataset: xr.Dataset, items: list[Item], patches: Patches, controls: Grid) -> xr.Dataset:
    """Add what a result within a subspace has: its controls' effects, and each pair's fold and orientation."""
    assert patches.fitted
    outcome = patches.design.outcome
    by_control = controls.array("", outcome.units)
    for name, long_name in CONTROLS.items():
        change = by_control.sel(control=name, drop=True)
        dataset[outcome.variable(name)] = labelled(change, long_name.format(outcome=outcome.name), outcome.units)
    folds = [patches.fitted.folds[item.pair.family] for item in items]
    return dataset.assign(
        fold=labelled(xr.DataArray(folds, dims="pair"), FOLD),
        turned=labelled(dataset["pair"].isin([*patches.turned]), "its source is like the other pairs' base"),
    ).assign_attrs(patches.fitted.attrs)
