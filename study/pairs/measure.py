"""The gate's baselines, the patches at the sites, and the map. Scores are reduced as they come, so memory is flat."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import xarray as xr

from patchstudy.analysis import deviations
from patchstudy.analysis.cells import labelled
from patchstudy.analysis.pairs import effects
from patchstudy.analysis.pairs.effects import CONDITIONS, CONTROLS, DIRECTIONS, KINDS
from patchstudy.analysis.subspaces import FOLD, PROJECTION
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


def development(design: Design, scorer: Scorer) -> xr.Dataset:
    items = prompts.build(design, design.side("development"), scorer.checkpoint)
    groups = [Cells.join(map(queries.baselines, job)) for job in in_jobs(items, [END])]
    scores, rescored = gate.baselines(groups, scorer, stem_of(items, [END]))
    logp, ties = grid(items, condition=CONDITIONS, candidate=CONDITIONS), grid(items, condition=CONDITIONS)
    logp.fill(scores.spread("candidate", lambda score: score.totals))
    ties.fill(rescored)
    dataset = xr.Dataset(
        {
            "baseline_logp": logp.array("baseline log probability of the answer", "nats"),
            "rescored": ties.array("a near tie, re-scored literally").astype(bool),
            "revision": labelled(
                xr.DataArray(scorer.model.source.revision), "hub commit, or hash of the model's folder"
            ),
        }
    )
    dataset = framed(design, items, dataset.expand_dims(model=[scorer.model.name]), scorer.model.name)
    dataset.attrs |= {"result": "pair_development", "title": "Development gate"}
    return dataset.assign(effects.gate(dataset))


def at_sites(design: Design, scorer: Scorer, title: str, split: str, fitted: xr.Dataset | None = None) -> xr.Dataset:
    names, regions = [*map(str, design.sites)], [site.region for site in design.sites]
    items = prompts.build(design, subspace.scored(design, split), scorer.checkpoint, design.sites)
    patches, jobs = _patches(design, KINDS, fitted), in_jobs(items, regions)
    groups = (Cells.join(map(patches.together, job)) for job in jobs)
    baseline = grid(items, condition=CONDITIONS, candidate=CONDITIONS)
    patched = grid(items, direction=DIRECTIONS, kind=KINDS, candidate=CONDITIONS)
    norm = grid(items, direction=DIRECTIONS, kind=KINDS, site=names)
    controls = grid(items, direction=DIRECTIONS, control=CONTROLS)
    transfers = grid(items, direction=DIRECTIONS, fitted_on=patches.fitted.fitted_on if patches.fitted else [])
    for scores in scorer.stream(groups, len(jobs), "Pairs, in groups", stem_of(items, regions)):
        baseline.fill(scores.having("condition").spread("candidate", lambda score: score.totals))
        patched.fill(scores.having("kind").spread("candidate", lambda score: score.totals))
        norm.fill(scores.having("kind").spread("site", lambda score: dict(zip(names, score.norms, strict=True))))
        controls.fill((changes := queries.log_odds(scores)).having("control"))
        transfers.fill(changes.having("fitted_on"))
    dataset = xr.Dataset(
        {
            "baseline_logp": baseline.array("baseline log probability of the answer", "nats"),
            "patched_logp": patched.array("patched log probability of the answer", "nats"),
            "patch_norm": norm.array("L2 norm of the state's change"),
            **site_tokens(items, "site", dict(zip(names, regions, strict=True)), scorer),
        },
        attrs={"result": "pair_patching", "title": title, "split": split, "sites": " + ".join(names)},
    )
    dataset.attrs |= deviations.as_attrs(foregone.warnings(design, items, scorer.checkpoint.blocks))
    if patches.fitted:
        projection = grid(items, condition=CONDITIONS, site=names)
        projection.fill(patches.fitted.projections(scorer, subspace.oriented(items, patches.turned), design.sites))
        dataset = _with_subspace(dataset, items, patches, controls).assign(
            transfer_log_odds=transfers.array("log_odds, with the subspace fitted on one construction or all", "nats"),
            projection=projection.array(PROJECTION),
        )
    return framed(design, items, dataset, scorer.model.name)


def analysed(design: Design, scores: xr.Dataset) -> xr.Dataset:
    """What `at_sites` gave, with its effects and their intervals."""
    return with_effects(design, scores.assign(effects.from_scores(scores)))


def patch_map(
    design: Design,
    scorer: Scorer,
    regions: Sequence[str],
    kinds: Sequence[str],
    component: str,
    fitted: xr.Dataset | None = None,
) -> xr.Dataset:
    items = prompts.build(design, design.side("development"), scorer.checkpoint)
    items = [item for item in items if any(region in item.tokens["base"].sites for region in regions)]
    places, patches = sites.sweep(component, scorer.checkpoint), _patches(design, kinds, fitted, transfers=False)
    axes: dict[str, Any] = {dim: [*dict.fromkeys(own[dim] for own, _ in places)] for dim in next(iter(places))[0]}
    change = grid(items, direction=DIRECTIONS, kind=kinds, region=regions, **axes)
    controls = grid(items, direction=DIRECTIONS, control=CONTROLS if patches.fitted else [], region=regions, **axes)
    margin = grid(items, condition=CONDITIONS)
    for region in regions:
        for scores in _sweep(patches, scorer, items, region, places):
            unpatched = scores.having("condition")
            margin.fill(Cells((own, queries.margin(score, own["condition"])) for own, score in unpatched))
            change.fill((changes := queries.log_odds(scores)).having("kind"))
            controls.fill(changes.having("control"))
    every = change.array(effects.LOG_ODDS, "nats")
    dataset = xr.Dataset(
        {
            "log_odds": every.sel(kind="cross", drop=True),
            "margin": margin.array(effects.MARGIN, "nats"),
            **({"control_log_odds": every.drop_sel(kind="cross")} if len(kinds) > 1 else {}),
            "foregone": foregone.in_a_map(items, regions, component, scorer.checkpoint.blocks, not patches.fitted),
            **site_tokens(items, "region", {region: region for region in regions}, scorer),
        },
        attrs={"result": "pair_map", "title": "Map", "split": "development", "patched": component},
    )
    if patches.fitted:
        dataset = _with_subspace(dataset, items, patches, controls)
    return with_effects(design, framed(design, items, dataset, scorer.model.name))


def _sweep(
    patches: Patches, scorer: Scorer, items: list[Item], region: str, places: Cells[Site]
) -> Iterator[Cells[Score]]:
    """A block's heads share a forward. Beside an identity patch they do not, so that it rounds as its baseline."""
    items = [item for item in items if region in item.tokens["base"].sites]
    shared = places.values[0].component == "head" and {"kind": "identity"} not in patches.variants
    heads, room = scorer.checkpoint.heads if shared else 1, PATCHED_TOKENS // max(reach_of(i, [region]) for i in items)
    abreast = max((count for count in range(1, min(heads, room) + 1) if heads % count == 0), default=1)
    jobs = in_jobs(items, [region], abreast)
    groups = (Cells.join(patches.one_by_one(item, region, places) for item in job) for job in jobs)
    return scorer.stream(groups, len(jobs), f"Pairs at {region}, in groups", stem_of(items, [region]), abreast)


def _patches(design: Design, kinds: Sequence[str], fitted: xr.Dataset | None, transfers: bool = True) -> Patches:
    variants = [{"kind": kind} for kind in kinds]
    if fitted is None:
        return Patches(design, variants)
    variants += [{"control": name} for name in CONTROLS]
    variants += [{"fitted_on": name} for name in fitted["fitted_on"].values.tolist() if transfers]
    return Patches(design, variants, Fitted(fitted), subspace.turned(design))


def _with_subspace(dataset: xr.Dataset, items: list[Item], patches: Patches, controls: Grid) -> xr.Dataset:
    assert patches.fitted
    found, folds = controls.array("", "nats"), patches.fitted.folds
    for name, long_name in CONTROLS.items():
        dataset[f"{name}_log_odds"] = labelled(found.sel(control=name, drop=True), long_name, "nats")
    return dataset.assign(
        fold=labelled(xr.DataArray([folds[item.pair.family] for item in items], dims="pair"), FOLD),
        turned=labelled(dataset["pair"].isin([*patches.turned]), "its source is like the other pairs' base"),
    ).assign_attrs(patches.fitted.attrs)
