"""The gate's baselines, and the patches at named sites. Scores are reduced as they come, so memory is flat."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import xarray as xr

from patchstudy.analysis import deviations
from patchstudy.analysis.cells import labelled
from patchstudy.analysis.pairs import effects, values
from patchstudy.analysis.pairs.effects import CONTROLS, KINDS
from patchstudy.analysis.pairs.gate import gate as apply_gate
from patchstudy.analysis.pairs.tasks import CONDITIONS, FACT, ONE_ANSWER
from patchstudy.analysis.pairs.words import has_patterns
from patchstudy.analysis.spec.files import Directions
from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.analysis.spec.tests import Patch
from patchstudy.analysis.subspaces import FOLD, PROJECTION
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.scores import Score

from ..measure import gate
from ..measure.cells import Cells, Grid, Labels
from ..measure.fits.fitted import Fits, Fitted, Given, Subspaces
from ..measure.fits.fitting import spelled
from ..measure.fits.means import Means
from ..measure.scorer import Scorer
from . import fitting, generating, orientation, prompts
from .checks import caveats, foregone
from .datasets import (
    BASELINE,
    baseline_grid,
    framed,
    grid,
    patch_grid,
    site_tokens,
    test_attrs,
    with_weights,
)
from .design import Design
from .passes import others, queries
from .passes.baselines import Baselines
from .passes.editor import Editor
from .passes.jobs import in_jobs, stem_of
from .passes.queries import Patches, by_answer
from .prompts import Item
from .table.marks import END

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_NOISE_PAIRS = 12


def development(design: Design, scorer: Scorer) -> xr.Dataset:
    """Score the development pairs unpatched, and apply the gate."""
    items = prompts.build(design, design.side("development"), scorer.checkpoint)
    margins = queries.between_prompts if design.task is ONE_ANSWER else queries.margins
    scores, rescored = gate.baselines(_unpatched_jobs(design, items), scorer, stem_of(items, [END]), margins)
    ties = grid(items, condition=design.conditions)
    ties.fill(rescored)
    dataset = xr.Dataset(
        {
            **_unpatched_variables(design, items, scores),
            "rescored": ties.array("a near tie, re-scored literally").astype(bool),
            "revision": labelled(
                xr.DataArray(scorer.model.source.revision), "hub commit, or hash of the model's folder"
            ),
        }
    )
    dataset = framed(design, items, dataset.expand_dims(model=[scorer.model.name]), scorer)
    dataset.attrs |= {"result": "pair_development", "title": "Development gate"}
    return dataset.assign(apply_gate(dataset))


def _unpatched_jobs(design: Design, items: list[Item]) -> list[Cells[Query]]:
    return [Cells.join(queries.baselines(design.task, item) for item in job) for job in in_jobs(items, [END])]


def _unpatched_variables(design: Design, items: list[Item], scores: Cells[Score]) -> dict[str, xr.DataArray]:
    """`baseline_logp` and, for facts, the `margin` that it cannot give."""
    logp = baseline_grid(design, items)
    logp.fill(by_answer(scores))
    variables = {"baseline_logp": logp.array(BASELINE, "nats")}
    if design.task is FACT:
        margin = grid(items, condition=design.conditions)
        margin.fill(queries.margins(scores))
        variables["margin"] = margin.array(FACT.margin, "nats")
    return variables


def noise_sample(design: Design, checkpoint: Checkpoint) -> list[Query]:
    """The unpatched queries of some development pairs, taken evenly from the table."""
    pairs = design.side("development") or design.pairs  # `study.patch` may be given none
    chosen = pairs[:: math.ceil(len(pairs) / _NOISE_PAIRS)]
    items = prompts.build(design, chosen, checkpoint)
    return [query for item in items for query in queries.baselines(design.task, item).values]


def unpatched(design: Design, scorer: Scorer) -> xr.Dataset:
    """Score the confirmation pairs with no patch, for hypotheses that are all about behaviour."""
    items = prompts.build(design, design.side("confirmation"), scorer.checkpoint)
    scores = scorer.score(_unpatched_jobs(design, items), "Pairs, in groups", stem_of(items, [END]))
    attrs = {"result": "pair_baseline", "title": "Confirmation", "split": "confirmation"}
    return framed(design, items, xr.Dataset(_unpatched_variables(design, items, scores), attrs=attrs), scorer)


def with_margins(design: Design, scores: xr.Dataset) -> xr.Dataset:
    """What `unpatched` gave, with its margins and the weights of its contrasts."""
    return with_weights(design, scores.assign(margin=values.margin(scores)))


def at_sites(design: Design, name: str, scorer: Scorer, split: str, fits: Fits) -> xr.Dataset:
    """Patch one test's sites together in each pair of `split`."""
    test = design.patches[name]
    names = [str(site) for site in test.named_sites]
    items = prompts.build(design, fitting.scored(design, split), scorer.checkpoint, test)
    no_control = without_a_control(test, [test.named_sites], items, scorer.checkpoint)
    patches = patches_of(design, name, test, scorer, fits, KINDS[: 2 if no_control else None], controls_of(test))
    outcome = patches.outcome
    jobs = in_jobs(items, test.regions)
    groups = (Cells.join(map(patches.together, job)) for job in jobs)

    baselines = Baselines(patches, items, only_odds=False)
    patched_value = patch_grid(design, test, items, kind=KINDS)
    patched = patch_grid(design, test, items, kind=KINDS, candidate=design.candidates)
    norm = patch_grid(design, test, items, kind=KINDS, site=names)
    controls = patch_grid(design, test, items, control=controls_of(test))
    fitted = patches.subspaces if isinstance(patches.subspaces, Fitted) else None
    transfers = patch_grid(design, test, items, fitted_on=fitted.fitted_on if fitted else [])
    title = f"Pairs of {name}, in groups" if name else "Pairs, in groups"
    for scores in scorer.stream(groups, len(jobs), title, stem_of(items, [*test.regions, *test.given_regions])):
        baselines.fill(scores)
        patched_value.fill(queries.patched_values(scores.having("kind"), outcome))
        patched.fill(by_answer(scores.having("kind")))
        norm.fill(scores.having("kind").spread("site", lambda score: dict(zip(names, score.norms, strict=False))))
        changes = queries.changes(scores, outcome)
        controls.fill(changes.having("control"))
        transfers.fill(changes.having("fitted_on"))

    dataset = xr.Dataset(
        {
            **baselines.variables(),
            "patched_logp": patched.array("patched log probability of the answer", "nats"),
            **site_tokens(items, "site", {str(site): site.region for site in test.named_sites}, scorer),
        },
        attrs=test_attrs(design, test) | no_control,
    )
    if not has_patterns(test):
        dataset["patch_norm"] = norm.array("L2 norm of the state's change")
    if not outcome.is_of_logp:
        dataset["patched_value"] = patched_value.array("the outcome's value in the patched pass", outcome.units)
    if test.generate:
        dataset["generated"] = generating.generated(patches, scorer, items)
    dataset = dataset.assign_coords(kind=effects.kinds_of(test))
    warnings = [
        *foregone.warnings(design, name, items, scorer.checkpoint),
        *caveats.of(patches, items, test.named_sites),
    ]
    dataset.attrs |= deviations.as_attrs(warnings)
    dataset = with_fits(dataset, items, patches, controls)
    if fitted:
        projection = grid(items, condition=CONDITIONS, site=names)
        projection.fill(
            fitted.projections(
                scorer, fitting.pairs_to_fit(items, patches.editor.turned, test.regions), test.named_sites
            )
        )
        long_name = f"{outcome.name}, with the subspace fitted on one construction or all"
        dataset[outcome.variable("transfer")] = transfers.array(long_name, outcome.units)
        dataset["projection"] = projection.array(PROJECTION)
    return framed(design, items, dataset, scorer)


def controls_of(test: Patch) -> list[str]:
    """The further patches of any subspace. Only an outcome of the answers' log probabilities has arbitrary ones."""
    return [name for name in CONTROLS if test.subspace and (test.outcome.is_of_logp or name != "arbitrary")]


def without_a_control(
    test: Patch, groups: Sequence[list[NamedSite]], items: list[Item], checkpoint: Checkpoint
) -> dict[str, str]:
    """The attribute that says why, if any of these groups of sites has too few others for the test's control."""
    reasons = [others.why_no_control(test, sites, items, checkpoint) for sites in groups]
    return {effects.NO_CONTROL: max(reasons)} if any(reasons) else {}


def patches_of(
    design: Design, name: str, test: Patch, scorer: Scorer, fits: Fits, kinds: Sequence[str], controls: Sequence[str]
) -> Patches:
    """A test's patches of these kinds, at each dose.

    A subspace adds these `controls`. At named sites it also adds a cross patch for each of its fits.
    """
    variants: list[Labels] = [{"kind": kind} for kind in kinds]
    subspaces: Subspaces | None = None
    variants += [{"control": control} for control in controls]
    if isinstance(test.subspace, Directions):
        arbitrary = fitting.arbitrary_answers(design, scorer.checkpoint)
        subspaces = Given(test.subspace, arbitrary, spelled(arbitrary, scorer.checkpoint))
    elif test.subspace:
        subspaces = fitted = Fitted(fits[fitting.key("subspace", name)])
        variants += [{"fitted_on": each} for each in fitted.fitted_on if test.sites]
    if test.dose:
        variants = [variant | {"dose": dose} for dose in test.dose for variant in variants]
    keys = fitting.key("means", name), fitting.key("given_means", name)
    means, given_means = (Means(fits[key]) if key in fits else None for key in keys)
    turned = orientation.turned(design) if subspaces or test.uses_mean_difference else set()
    given = [Editor(design, patch, given_means, turned) for patch in test.given]
    return Patches(Editor(design, test, means, turned), given, variants, scorer.checkpoint, subspaces)


def with_fits(dataset: xr.Dataset, items: list[Item], patches: Patches, controls: Grid | None = None) -> xr.Dataset:
    """Add what a subspace or a mean gives a result: any controls' effects, and each pair's fold and orientation."""
    outcome = patches.outcome
    if patches.subspaces and controls:
        by_control = controls.array("", outcome.units)
        for name in by_control["control"].values:
            change = by_control.sel(control=name, drop=True)
            long_name = CONTROLS[name].format(outcome=outcome.name)
            dataset[outcome.variable(name)] = labelled(change, long_name, outcome.units)
    if patches.subspaces or patches.test.uses_mean_difference:
        dataset["turned"] = labelled(
            dataset["pair"].isin([*patches.editor.turned]), "its source is like the other pairs' base"
        )
    given_means = next((each.means for each in patches.given), None)
    for prefix, fit in (("", patches.subspaces), ("", patches.editor.means), ("given_", given_means)):
        if isinstance(fit, Fitted | Means):  # which have the same folds
            dataset["fold"] = labelled(xr.DataArray([fit.folds[item.pair.family] for item in items], dims="pair"), FOLD)
        if fit:
            dataset = dataset.assign_attrs({prefix + key: value for key, value in fit.attrs.items()})
    return dataset
