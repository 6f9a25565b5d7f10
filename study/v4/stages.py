"""V4's stages: the development gate, confirmation, and the exploratory stages beside them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from patchstudy.analysis import contrasts, gate
from patchstudy.analysis.v4.protocol import KINDS
from patchstudy.traces.job import Job

from .. import models, start, terminal
from ..arrays import variable
from ..attempt import attempt, stamp, verified
from ..errors import Refusal
from ..files import TextFile
from ..models import Model
from ..scoring import Scorer
from ..start import Opened, Request
from ..tokens import Encoder
from . import datasets, items, lineage
from .design import V4, Design, Family

NEAR_TIE = 1e-3


def align(
    design: Design, model: Model, families: Sequence[Family] = (), regions: Sequence[str] = ()
) -> list[list[items.Item]]:
    checkpoint = models.describe(model)
    if (layer := design.study.site.block(checkpoint.blocks)) >= checkpoint.blocks:
        raise Refusal(f"site.layer is {layer}, but the blocks of {model.name} run from 0 to {checkpoint.blocks - 1}.")
    return items.build(design, families or design.families, Encoder(checkpoint), regions or [design.study.site.region])


def _describe(design: Design, ladder: list[Model], files: dict[str, TextFile]) -> dict[str, Any]:
    return lineage.add_to(start.departures(V4, design, ladder), design, ladder, files)


def dev_gate(request: Request) -> None:
    run = start.begin(V4, request, align, _describe)
    folder = run.folder
    if not folder._finished("development"):
        with folder.locked():
            # Only a failed gate moves on to the next model. An error leaves this loop.
            while not folder._finished("development"):
                tried = folder._log("result", "development")
                _gate(run, run.ladder[len(tried)], is_last=len(tried) + 1 == len(run.ladder))
    here = terminal.quoted(folder.path)
    steps = [
        f"patchstudy explore --run {here}  (make explore): patch the development families, as exploratory",
        f'patchstudy amend {here} my-study --reason "...": change the study, and keep its lineage',
        "patchstudy dev-gate --model ID  (make dev-gate MODEL=ID): try another model",
    ]
    if folder._log("result", "development")[-1]["passed"]:
        steps = [f"patchstudy confirm --run {here}  (make confirm): run the confirmation families, once"]
    terminal.show_result(folder, "development", steps)


def _gate(run: Opened[Design], model: Model, is_last: bool) -> None:
    run.checkpoint(model)
    families = align(run.design, model, run.design.development)
    with attempt(run, "development", model) as scorer:
        dataset = _baselines(run.design, families, scorer).assign(revision=xr.DataArray(model.source.revision))
        dataset["revision"].attrs = {"long_name": "hub commit, or hash of the model's folder", "units": "1"}
        dataset = stamp(dataset.expand_dims(model=[model.name]), scorer, model, evidence="gate")
        if "development" in run.folder.results:
            dataset = _after(run.folder["development"], dataset)
        outcome = gate(dataset["baseline_logp"])
        dataset = dataset.assign(outcome).assign_attrs(result="development", title="Development gate")
        passed = bool(outcome["passed"][-1])
        run.folder.publish("development", verified(dataset), final=passed or is_last, passed=passed, model=model.name)
    if not (passed or is_last):
        terminal.note(f"{model.name} failed the gate, so the ladder moves on")


def _baselines(design: Design, families: datasets.Families, scorer: Scorer) -> xr.Dataset:
    jobs = [datasets.baseline_job(family) for family in families]
    scores = scorer.score(jobs, "Development families")
    # Rounding in the tree must never decide a gate.
    near = max(NEAR_TIE, scorer.tolerances["engines"]) if scorer.method == "tree" else -1
    close = np.array([[abs(score.totals[0] - score.totals[1]) <= near for score in family] for family in scores])
    if cells := np.argwhere(close).tolist():
        again = scorer.literally(Job(tuple(jobs[f].queries[i] for f, i in cells)), "Near ties")
        for (f, i), score in zip(cells, again, strict=True):
            scores[f][i] = score
    dataset = datasets.development(design, families, scores)
    return dataset.assign(rescored=variable(dataset, datasets.ITEM, close, "a near tie, re-scored literally"))


def _after(earlier: xr.Dataset, latest: xr.Dataset) -> xr.Dataset:
    # A kill may have left the latest model in the file but not in the history.
    earlier = earlier[list(latest.data_vars)].drop_sel(model=latest["model"].values, errors="ignore")
    both = xr.concat([earlier, latest], "model", join="outer", fill_value={"candidate_token": -1})
    attrs = latest.attrs | {name: ", ".join(both[name].values) for name in ("model", "revision")}
    for name in ("causal_prefix_error", "engine_difference", *(key for key in attrs if key.startswith("tolerance_"))):
        attrs[name] = np.fmax(earlier.attrs[name], latest.attrs[name])
    for name in ("engine", "engine_note", "numerics"):
        attrs[name] = (
            "; ".join(dict.fromkeys(d.attrs[name] for d in (earlier, latest) if d.attrs[name] != "none")) or "none"
        )
    return both.drop_attrs(deep=False).assign_attrs(attrs)


def _after_gate(request: Request) -> tuple[Opened[Design], Model]:
    """The run, and the last model whose gate finished."""
    run = start.reopen(V4, request.run or start.LATEST_GATE, request)
    tried = run.folder._log("result", "development")
    if not tried:
        raise Refusal(f"The gate in {run.folder.path} has not finished. Run the same `dev-gate` command again.")
    return run, run.ladder[len(tried) - 1]


def confirm(request: Request) -> None:
    run, model = _after_gate(request)
    folder, here = run.folder, terminal.quoted(run.folder.path)
    if not (folder._finished("development") and gate(folder["development"]["baseline_logp"])["passed"][-1]):
        raise Refusal(
            f"No model has passed the gate in {here} ({model.name} failed), so the confirmation families stay unseen. "
            f"Run `patchstudy explore --run {here}` (make explore), or gate another model."
        )
    if not folder._finished("confirmation"):
        with folder.locked():
            looked = dict.fromkeys(
                e["stage"].split("-")[0] for e in folder._log("started") if e["stage"] != "development"
            )
            commands = [{"exploration": "explore"}.get(stage, stage) for stage in looked if stage != "confirmation"]
            deviations = [f"An earlier `{command}` patched the development families" for command in commands]
            if seen := lineage.seen_among(folder, run.design.confirmation):
                deviations.append(f"Confirmation families already seen by an earlier study: {', '.join(seen)}")
            _patch(run, model, "confirmation", "exploratory" if seen else "confirmatory", deviations)
    terminal.show_result(folder, "confirmation")


def explore(request: Request) -> None:
    run, model = _after_gate(request)
    if not run.folder._finished("exploration"):
        with run.folder.locked():
            deviation = "`explore` patches the development families, which the protocol does not allow"
            _patch(run, model, "exploration", "exploratory", [deviation])
    here = terminal.quoted(run.folder.path)
    terminal.show_result(
        run.folder, "exploration", [f"patchstudy map --run {here}: the same, at every block and region"]
    )


def _patch(run: Opened[Design], model: Model, stage: str, evidence: str, deviations: list[str]) -> None:
    if run.folder._finished(stage):  # by another process, while this one waited to start
        return
    split = "confirmation" if stage == "confirmation" else "development"
    run.checkpoint(model)
    families = align(run.design, model, getattr(run.design, split))
    with attempt(run, stage, model) as scorer:
        dataset = patch(run.design, families, scorer).assign_attrs(title=stage.capitalize(), split=split)
        run.folder.publish(stage, verified(stamp(dataset, scorer, model, evidence, deviations)))


def patch(design: Design, families: datasets.Families, scorer: Scorer) -> xr.Dataset:
    """The patching stage at the study's site."""
    checkpoint, site = scorer.engine.checkpoint, design.study.site
    layer = site.block(checkpoint.blocks)
    patching = datasets.Patching(design, site.region, [layer], KINDS, ancillary=True)
    jobs = [patching.job(family) for family in families]
    scores = patching.scores(families, scorer.score(jobs, "Families"), Encoder(checkpoint))
    dataset = patching.shared(families).assign(scores.squeeze("layer", drop=True))
    count = sum(query.patch is not None for job in jobs for query in job.queries)
    return dataset.assign(contrasts(dataset)).assign_attrs(
        result="patching", layer=layer, region=site.region, interventions=count
    )


def patch_map(request: Request, regions: Sequence[str], controls: bool) -> None:
    run, model = _after_gate(request)
    folder, study = run.folder, run.design.study
    regions = list(dict.fromkeys(regions)) or study.regions_after_gap
    if unknown := [region for region in regions if region not in study.regions]:
        raise Refusal(f"{', '.join(unknown)}: not a region of every sentence. Choose from: {', '.join(study.regions)}.")
    if controls and not set(regions) <= set(study.regions_after_gap):
        raise Refusal(f"--controls needs regions after the gap. Choose from: {', '.join(study.regions_after_gap)}.")
    asked = {"model": model.name, "regions": regions, "kinds": KINDS if controls else ["cross"]}
    with folder.locked():
        stage = folder.stage_for("map", asked)
        if not folder._finished(stage):
            _map(run, model, stage, asked)
    step = f'patchstudy amend {terminal.quoted(folder.path)} my-study --reason "...": freeze a site in [site]'
    terminal.show_result(folder, stage, [step])


def _map(run: Opened[Design], model: Model, stage: str, asked: dict[str, Any]) -> None:
    design, checkpoint = run.design, run.checkpoint(model)
    families = align(design, model, design.development, asked["regions"])
    plans = [
        datasets.Patching(design, region, range(checkpoint.blocks), asked["kinds"], False)
        for region in asked["regions"]
    ]
    with attempt(run, stage, model, asked) as scorer:
        scores = scorer.score([plan.job(family) for plan in plans for family in families], "Regions × families")
        by_region = [
            plan.scores(families, scores[index * len(families) :][: len(families)], Encoder(checkpoint))
            for index, plan in enumerate(plans)
        ]
        dataset = (
            plans[0].shared(families).assign(xr.concat(by_region, "region").assign_coords(region=asked["regions"]))
        )
        dataset.attrs |= {"result": "map", "title": "Map", "split": "development"}
        dataset = dataset.assign(contrasts(dataset))
        deviation = "`map` searches over sites in the development families, which the protocol does not allow"
        run.folder.publish(stage, verified(stamp(dataset, scorer, model, "exploratory", [deviation])))
