"""The gate's baselines, and the patches at named sites. Scores are reduced as they come, so memory is flat."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import xarray as xr

from patchstudy.analysis import deviations
from patchstudy.analysis.cells import labelled
from patchstudy.analysis.deviations import Deviation, warning
from patchstudy.analysis.pairs import effects, several
from patchstudy.analysis.pairs.circuits import measures
from patchstudy.analysis.pairs.effects import CONDITIONS, CONTROLS, KINDS
from patchstudy.analysis.pairs.gate import gate as apply_gate
from patchstudy.analysis.spec.edits import MEAN
from patchstudy.analysis.spec.files import Directions
from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.analysis.spec.tests import Circuit
from patchstudy.analysis.stored import circuit_of
from patchstudy.analysis.subspaces import FOLD, PROJECTION
from patchstudy.analysis.wording.phrases import listed
from patchstudy.traces.job.queries import Query

from ..measure import gate
from ..measure.cells import Cells, Grid, Labels
from ..measure.fits.fitted import NO_FITS, Fits, Fitted, Given, Subspaces
from ..measure.fits.fitting import spelled
from ..measure.fits.means import Means
from ..measure.scorer import Scorer
from . import fitting, foregone, orientation, prompts, queries
from .circuits import testing
from .datasets import (
    BASELINE,
    baseline_grid,
    framed,
    grid,
    patch_grid,
    site_tokens,
    test_attrs,
    with_effects,
    with_weights,
)
from .design import Design
from .prompts import Item
from .queries import Patches, by_answer, in_jobs, stem_of
from .table.marks import END

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_NOISE_PAIRS = 12


def development(design: Design, scorer: Scorer) -> xr.Dataset:
    """Score the development pairs unpatched, and apply the gate."""
    items = prompts.build(design, design.side("development"), scorer.checkpoint)
    margins = gate.between_candidates if design.candidates == CONDITIONS else queries.between_prompts
    scores, rescored = gate.baselines(_unpatched_jobs(items), scorer, stem_of(items, [END]), margins)
    logp = baseline_grid(design, items)
    logp.fill(by_answer(scores))
    ties = grid(items, condition=design.conditions)
    ties.fill(rescored)
    dataset = xr.Dataset(
        {
            "baseline_logp": logp.array(BASELINE, "nats"),
            "rescored": ties.array("a near tie, re-scored literally").astype(bool),
            "revision": labelled(
                xr.DataArray(scorer.model.source.revision), "hub commit, or hash of the model's folder"
            ),
        }
    )
    dataset = framed(design, items, dataset.expand_dims(model=[scorer.model.name]), scorer)
    dataset.attrs |= {"result": "pair_development", "title": "Development gate"}
    return dataset.assign(apply_gate(dataset))


def _unpatched_jobs(items: list[Item]) -> list[Cells[Query]]:
    return [Cells.join(map(queries.baselines, job)) for job in in_jobs(items, [END])]


def noise_sample(design: Design, checkpoint: Checkpoint) -> list[Query]:
    """The unpatched queries of some development pairs, taken evenly from the table."""
    pairs = design.side("development") or design.pairs  # `study.patch` may be given none
    chosen = pairs[:: math.ceil(len(pairs) / _NOISE_PAIRS)]
    return [query for item in prompts.build(design, chosen, checkpoint) for query in queries.baselines(item).values]


def unpatched(design: Design, scorer: Scorer) -> xr.Dataset:
    """Score the confirmation pairs with no patch, for hypotheses that are all about behaviour."""
    items = prompts.build(design, design.side("confirmation"), scorer.checkpoint)
    logp = baseline_grid(design, items)
    logp.fill(by_answer(scorer.score(_unpatched_jobs(items), "Pairs, in groups", stem_of(items, [END]))))
    attrs = {"result": "pair_baseline", "title": "Confirmation", "split": "confirmation"}
    return framed(design, items, xr.Dataset({"baseline_logp": logp.array(BASELINE, "nats")}, attrs=attrs), scorer)


def with_margins(design: Design, scores: xr.Dataset) -> xr.Dataset:
    """What `unpatched` gave, with its margins and the weights of its contrasts."""
    return with_weights(design, scores.assign(margin=effects.margin(scores)))


def at_sites(design: Design, scorer: Scorer, title: str, split: str, fits: Fits = NO_FITS) -> xr.Dataset:
    """Make each of the design's tests in each pair of `split`, and give the scores. `analysed` adds the effects."""
    by_test = {}
    for name, test in design.tests.items():
        if isinstance(test, Circuit):
            found = fits.get(fitting.key("circuit", name))
            result = testing.measure(design, name, test, scorer, fitting.scored(design, split), found)
        else:
            result = _one_test(design, name, scorer, split, fits)
        by_test[name] = result.assign_attrs(
            result="pair_circuit" if isinstance(test, Circuit) else "pair_patching", title=title, split=split
        )
    return several.joined(by_test)


def analysed(design: Design, scores: xr.Dataset) -> xr.Dataset:
    """What `at_sites` gave, with its effects and their intervals."""

    def analyse(of_one_test: xr.Dataset) -> xr.Dataset:
        if circuit_of(of_one_test):
            return of_one_test.assign(measures.of_a_test(of_one_test))
        return with_effects(design, of_one_test.assign(effects.from_scores(of_one_test, design.outcome)))

    return several.each_test(scores, analyse)


def _one_test(design: Design, name: str, scorer: Scorer, split: str, fits: Fits) -> xr.Dataset:
    """Patch one test's sites together in each pair of `split`."""
    test, outcome = design.patches[name], design.outcome
    names = [str(site) for site in test.named_sites]
    items = prompts.build(design, fitting.scored(design, split), scorer.checkpoint, test)
    patches = patches_of(design, name, scorer, fits, KINDS, list(CONTROLS))
    jobs = in_jobs(items, test.regions)
    groups = (Cells.join(map(patches.together, job)) for job in jobs)

    baseline = baseline_grid(design, items)
    patched = patch_grid(design, test, items, kind=KINDS, candidate=design.candidates)
    norm = patch_grid(design, test, items, kind=KINDS, site=names)
    controls = patch_grid(design, test, items, control=CONTROLS)
    fitted = patches.subspaces if isinstance(patches.subspaces, Fitted) else None
    transfers = patch_grid(design, test, items, fitted_on=fitted.fitted_on if fitted else [])
    title = f"Pairs of {name}, in groups" if name else "Pairs, in groups"
    for scores in scorer.stream(groups, len(jobs), title, stem_of(items, test.regions)):
        baseline.fill(by_answer(scores.having("condition")))
        patched.fill(by_answer(scores.having("kind")))
        norm.fill(scores.having("kind").spread("site", lambda score: dict(zip(names, score.norms, strict=True))))
        changes = queries.changes(scores, outcome)
        controls.fill(changes.having("control"))
        transfers.fill(changes.having("fitted_on"))

    dataset = xr.Dataset(
        {
            "baseline_logp": baseline.array(BASELINE, "nats"),
            "patched_logp": patched.array("patched log probability of the answer", "nats"),
            "patch_norm": norm.array("L2 norm of the state's change"),
            **site_tokens(items, "site", {str(site): site.region for site in test.named_sites}, scorer),
        },
        attrs=test_attrs(design, test),
    )
    dataset = dataset.assign_coords(kind=effects.kinds_of(test))
    warnings = [*foregone.warnings(design, name, items, scorer.checkpoint), *caveats(patches, items, test.named_sites)]
    dataset.attrs |= deviations.as_attrs(warnings)
    dataset = with_fits(dataset, items, patches, controls)
    if fitted:
        projection = grid(items, condition=CONDITIONS, site=names)
        projection.fill(
            fitted.projections(scorer, fitting.pairs_to_fit(items, patches.turned, test.regions), test.named_sites)
        )
        long_name = f"{outcome.name}, with the subspace fitted on one construction or all"
        dataset[outcome.variable("transfer")] = transfers.array(long_name, outcome.units)
        dataset["projection"] = projection.array(PROJECTION)
    return framed(design, items, dataset, scorer)


def patches_of(
    design: Design, name: str, scorer: Scorer, fits: Fits, kinds: Sequence[str], controls: Sequence[str]
) -> Patches:
    """A test's patches of these kinds, at each dose.

    A subspace adds these `controls`. At named sites it also adds a cross patch for each of its fits.
    """
    test = design.patches[name]
    variants: list[Labels] = [{"kind": kind} for kind in kinds]
    subspaces: Subspaces | None = None
    if test.subspace:
        variants += [{"control": control} for control in controls]
    if isinstance(test.subspace, Directions):
        arbitrary = fitting.arbitrary_answers(design, scorer.checkpoint)
        subspaces = Given(test.subspace, arbitrary, spelled(arbitrary, scorer.checkpoint))
    elif test.subspace:
        subspaces = fitted = Fitted(fits[fitting.key("subspace", name)])
        variants += [{"fitted_on": each} for each in fitted.fitted_on if test.sites]
    if test.dose:
        variants = [variant | {"dose": dose} for dose in test.dose for variant in variants]
    means = Means(fits[fitting.key("means", name)]) if test.edit.needs_means else None
    turned = orientation.turned(design) if subspaces or test.dose else set()
    return Patches(design, test, variants, subspaces, means, turned)


def caveats(patches: Patches, items: list[Item], sites: Sequence[NamedSite]) -> Iterator[Deviation]:
    """Warn of what a test does at these sites that a reader might not expect."""
    design, test = patches.design, patches.test
    for site in {site.region: site for site in sites if site.is_a_span}.values():
        having = [item for item in items if item.has_region(site.region)]
        recipients = [(item.pair, item.tokens[condition]) for item in having for condition in design.recipients]
        if patches.means and design.takes_means_by_token(test):
            pooled = [
                pair.name
                for pair, tokens in recipients
                if not patches.means.has_tokens(pair.family, site, len(tokens.at(site.region)))
            ]
            if pooled:
                yield warning(
                    f"in {len(pooled)} of {len(recipients)} prompts, no fitting prompt has as many tokens in "
                    f"{site.region}, so the mean over all its tokens stands at each: {listed([*dict.fromkeys(pooled)])}"
                )
        to_the_end = [tokens for _, tokens in recipients if tokens.at(site.region)[-1] == tokens.prompt.last]
        if long := sum(any(len(member) > 1 for member in tokens.every_member) for tokens in to_the_end):
            yield warning(
                f"the edit of {site.region} ends with the prompt. After {long} of {len(recipients)} prompts an answer "
                "has several tokens, and their own states are not edited"
            )
    answers = {str(pair.answers["base"]) for pair in design.pairs if "source" not in pair.prompts}
    if test.edit == MEAN and len(answers) == 1:
        yield warning(
            "every prompt has the same answer, so their mean keeps whatever leads to it, and may remove nothing. "
            "Add prompts that have the rival answer, as rows or as a column source"
        )
    if patches.subspaces and not test.uses_mean_difference and (doubt := orientation.doubt(design)):
        yield warning(
            "selectivity may be too high, since the arbitrary answers need every pair the same way round, and "
            f"{doubt}. A column base_type would settle that"
        )


def with_fits(dataset: xr.Dataset, items: list[Item], patches: Patches, controls: Grid) -> xr.Dataset:
    """Add what a subspace or a mean gives a result: any controls' effects, and each pair's fold and orientation."""
    outcome = patches.design.outcome
    if patches.subspaces:
        by_control = controls.array("", outcome.units)
        for name in by_control["control"].values:
            change = by_control.sel(control=name, drop=True)
            long_name = CONTROLS[name].format(outcome=outcome.name)
            dataset[outcome.variable(name)] = labelled(change, long_name, outcome.units)
    if patches.subspaces or patches.test.dose:
        dataset["turned"] = labelled(
            dataset["pair"].isin([*patches.turned]), "its source is like the other pairs' base"
        )
    for fit in (patches.subspaces, patches.means):
        if isinstance(fit, Fitted | Means):  # which have the same folds
            dataset["fold"] = labelled(xr.DataArray([fit.folds[item.pair.family] for item in items], dims="pair"), FOLD)
        if fit:
            dataset = dataset.assign_attrs(fit.attrs)
    return dataset
