"""V4's results in words and tables. With `full` false, only what suits a terminal."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import pandas as pd
import xarray as xr

from .. import foregone, stamps
from ..stats.intervals import MOST_EXACT, Rule, supplementary
from ..wording.parts import (
    Heading,
    Methods,
    Notice,
    Part,
    Plot,
    Table,
    frame,
    map_methods,
    methods_opening,
    numerical_checks,
    shipped_materials,
    what_is_patched,
)
from ..wording.phrases import PEAK
from .contrasts import accuracy, ancillary, effects, flips, resample
from .gate import STRATUM, biased_strata, diagnose, one_sided_warnings
from .protocol import Marks, sign_or_weights

_SCORING = "Each candidate was scored as the sum of its tokens' log probabilities."
_V4_LIMITS = (
    "This design does not separate first mention from every grammatical subject, and the constructions differ "
    "in complexity. A question-dependent effect is not by itself proof of an abstract role circuit."
)
_LIMITS = (
    "Each item's random control is fixed, so intervals leave out uncertainty over random seeds. Every contrast is "
    "reported, and its interval has no adjustment for multiplicity and makes no claim of discovery. Null, "
    "failed-competence and non-specific-control outcomes are reportable endpoints."
)


def development(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """The gate's sections: each model's table of strata, and its diagnosis."""
    families = dataset.sizes["family"]
    for index, model in enumerate(dataset["model"].values):
        found = diagnose(dataset["baseline_logp"].isel(model=index, drop=True))
        cells = found["families_correct"].to_pandas().map(lambda count: f"{count}/{families}")
        cells += found["stratum_passed"].to_pandas().map(lambda passed: " pass" if passed else " FAIL")
        caption = (
            f"Gate {'PASSED' if found['passed'] else 'FAILED'} for {model}. Families right under both reversals, "
            f"in {found['margin'].size} baselines; each cell needs {found['families_required'].item()}."
        )
        yield Table(f"gate-{index + 1}", caption, cells.reset_index())
        yield from explain(found)
        if full:
            yield from _diagnosis_tables(found, str(model), index + 1)
    if full:
        yield Plot("gate_grid", "The gate, by construction and question.", dataset)
        yield Plot("gate_margins", "Each prompt's margin. A family needs both of its points above zero.", dataset)
        yield numerical_checks(dataset)
        yield Methods(
            "Methods: the gate",
            f"The gate used the clean condition of {families} development families, and "
            f"required {dataset['answer_sign'].attrs['gate_fraction']:.0%} of them to be answered correctly under both "
            "participant reversals in every construction and question; ties failed.",
            (methods_opening(dataset), _SCORING),
        )


def explain(found: xr.Dataset) -> Iterator[Part]:
    """Put what `diagnose` found for one model into sentences: its biases of position, and its accuracy."""
    prompts = found["margin"].size // found.sizes["construction"]
    for name in found["construction"].values:
        construction = found.sel(construction=name)
        if not construction["stratum_passed"].all():
            position = "first" if construction["chose_first"] >= construction["chose_second"] else "second"
            times = construction[f"chose_{position}"].item()
            yield f"{name} drew the {position} participant {times} times in {prompts}."
    warnings = one_sided_warnings(sign_or_weights(found["margin"], "answer_sign"))
    for line in warnings:
        yield Notice(f"Warning: {line}.")
    if not warnings:
        for stratum in biased_strata(found):
            yield Notice(
                f"{stratum} passes only through a position bias: "
                "the model gives the same position where it is the wrong answer."
            )
    mass = found["candidate_mass"]
    yield (
        f"{(found['margin'] > 0).mean().item():.0%} of prompts were answered rightly. The two candidates held a "
        f"median {mass.median().item():.1%} of the probability, and at least {mass.min().item():.1%}."
    )


def _diagnosis_tables(found: xr.Dataset, model: str, number: int) -> Iterator[Part]:
    """Tabulate one model's choices, failed families and margins. `number` is its place in the ladder, from 1."""
    choices = frame(found[["chose_first", "chose_second"]], "construction")
    yield Table(f"choices-{number}", f"Choice by order of mention, {model}", choices)
    failed = frame((found["margin"] <= 0).any("reversal"), *STRATUM, "family").query("margin")
    if len(failed):
        names = failed.groupby(list(STRATUM), sort=False)["family"].agg(", ".join).reset_index()
        yield Table(f"failed-families-{number}", f"Families that failed, {model}", names)
    prompts = frame(found[["margin", "candidate_mass"]], *STRATUM, "family", "reversal")
    yield Table(f"margins-{number}", f"Margin (nats) and candidate mass of each prompt, {model}", prompts, folded=True)


def patching(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """The sections of an exploration or a confirmation at one site."""
    yield (
        f"{dataset.sizes['family']} families: {dataset['baseline_logp'].size // 2} baselines and "
        f"{dataset.attrs['interventions']} interventions. "
        "Positive first-versus-second effects mean that the clean state favours the first participant."
    )
    yield Table("contrasts", "Contrasts in nats, with 95% intervals over families", _intervals(dataset))
    yield _weights(dataset)
    yield from _overlaps(dataset)
    if not full:
        yield _flips(dataset)
        clean, gap = accuracy(dataset).mean(["construction", "question"]).values
        yield f"Baseline accuracy: {clean:.0%} clean, {gap:.0%} gap."
        yield numerical_checks(dataset)
        return
    yield Plot("forest", "Every contrast with its controls. Small points are families.", dataset)
    yield from _supplementary(dataset)
    yield from _effects_flips_and_accuracy(dataset)
    if "patched_ancillary" in dataset:
        yield from _ancillary(dataset)
    yield _checks_with_norms(dataset)
    yield _patching_methods(dataset)
    yield _limits(dataset)


def _flips(dataset: xr.Dataset) -> Table:
    """Tabulate how many patches of each kind and direction changed the preferred answer."""
    counts = flips(dataset).transpose("kind", "direction").to_pandas().map("{:g}".format).reset_index()
    patches = dataset["patch_norm"].size // (dataset.sizes["kind"] * dataset.sizes["direction"])
    return Table("flips", f"Preferred-answer flips, of {patches} patches each", counts)


def _supplementary(dataset: xr.Dataset) -> Iterator[Part]:
    """The section of small-sample statistics, which are outside the protocol."""
    yield Heading("Supplementary statistics")
    if not Rule.of(dataset.attrs).is_studentised:
        yield (
            "The bootstrap interval above is the protocol's, and is primary. With few families it is too narrow: "
            "with six it covers about 86% of the time. These are outside the protocol."
        )
    is_exact = dataset.sizes["family"] <= MOST_EXACT
    yield f"The sign-flip test is {'exact' if is_exact else 'estimated from 9,999 seeded flips'}."
    table = frame(supplementary(dataset["family_effect"]), "contrast", "estimate")
    yield Table("supplementary", "95% t interval, sign-flip p and leave-one-family-out range (nats)", table)


def _effects_flips_and_accuracy(dataset: xr.Dataset) -> Iterator[Part]:
    """The section on the protocol's effect E in each construction and question, with flips and baseline accuracy."""
    yield Heading("Effects, flips and accuracy")
    yield Plot(
        "effects_by_cell",
        "The effect in each construction. Dots are families.",
        dataset,
    )
    cells = frame(resample(effects(dataset)["E"], dataset), "kind", "construction", "question")
    yield Table("effects", "E by kind, construction and question (nats)", cells, folded=True)
    yield _flips(dataset)
    shares = accuracy(dataset).to_dataset("condition")
    yield Table("accuracy", "Baseline accuracy", frame(shares, "construction", "question"))


def _ancillary(dataset: xr.Dataset) -> Iterator[Part]:
    """The section on the ancillary contrast: the patch's effect on the log odds of two next tokens, at the site.

    A construction is marked counterfactual if its sentence does not go on with such a token.
    """
    table = frame(ancillary(dataset), "construction", "kind")
    counterfactual = dataset["construction"].values[dataset["ancillary_counterfactual"].values == 1]
    table["note"] = ["counterfactual" if name in counterfactual else "" for name in table["construction"]]
    yield Heading("Ancillary contrast")
    yield "This is no primary endpoint. Where it is marked counterfactual, the sentence does not go on that way."
    yield Table("ancillary", f"Effect on {dataset['patched_ancillary'].attrs['long_name']} (nats)", table)


def _checks_with_norms(dataset: xr.Dataset) -> Table:
    """The numerical checks, with how far the controls' norms lie from the cross patch's."""
    if Marks.of(dataset).subspace:  # a subspace's controls are matched in rank, so their norms differ
        return numerical_checks(dataset)
    cross = dataset["patch_norm"].sel(kind="cross")
    controls = dataset["patch_norm"].sel(kind=["lexical", "random"])
    mismatch = abs(controls - cross) / (1 + cross)
    return numerical_checks(dataset, relative_norm_mismatch=(mismatch.max().item(), dataset.attrs["tolerance_norm"]))


def _patching_methods(dataset: xr.Dataset) -> Methods:
    """The methods paragraph: the site, the controls, the averaging and the intervals."""
    attrs = dataset.attrs
    draws = dataset.sizes.get("draw", 1)
    if Marks.of(dataset).subspace:
        controls = (
            f"{draws} seeded random subspace(s), beside the whole state. The lexical change was "
            "matched to the whole state's L2 norm, and then confined to the fitted direction"
        )
    else:
        controls = f"{draws} seeded random direction(s), the last two matched to the cross patch's L2 norm"
    return Methods(
        f"Methods: the {attrs['title'].lower()}",
        f"In {dataset.sizes['family']} {attrs['split']} families we patched the output of "
        f"zero-based block {attrs['layer']} at the last token of the region “{attrs['region']}”, in both directions "
        "between the clean prompt and one with the marked tokens removed and all other position ids preserved. "
        f"Controls were the identity, a lexical replacement and {controls}. "
        "Effects on the first-versus-second log odds were averaged over directions (gap-to-clean reversed) and "
        f"participant reversals within each family. {Rule.of(attrs).in_words()} No family was excluded. "
        f"The analysis is {stamps.evidence(attrs)}.",
        (methods_opening(dataset), _SCORING),
    )


def _limits(dataset: xr.Dataset) -> Methods:
    """The paragraph on the method's limits, which for V4 itself begins with those of its design."""
    sentences = [*shipped_materials(dataset, "families", "demonstrations"), _LIMITS]
    if dataset.attrs["protocol"] == "V4":
        return Methods("Limits of the protocol", " ".join([_V4_LIMITS, *sentences]))
    return Methods("Limits of the method", " ".join(sentences))


def patch_map(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """A map's largest effects, among sites whose outcome is not known beforehand. With `full`, also every cell."""
    yield f"Each patch replaced {what_is_patched(dataset)}."
    cross = dataset.sel(estimate="cross", drop=True)
    site = [str(dim) for dim in cross["effect_mean"].dims if dim != "contrast"]  # region, layer and any head
    cells = _intervals(cross, "contrast", *site)
    means = foregone.open_cells(dataset, cross["effect_mean"])
    cells = cells[frame(means, "contrast", *site)["effect_mean"].notna()]  # NaN where the outcome is known
    magnitudes = cells["mean"].abs().groupby([cells["contrast"], cells["region"]], sort=False)
    peaks = cells.loc[magnitudes.idxmax()]
    yield Table("peaks", "The block with the largest cross effect (nats), for each contrast and region", peaks)
    yield _weights(dataset)
    yield from _overlaps(dataset)
    yield f"{PEAK} To test a site, freeze it in an amended study and confirm on unseen families."
    if full:
        yield Plot("map_heatmaps", "The patch's effect at each region's last token, block by block.", dataset)
        every = _intervals(dataset, "contrast", "estimate", *site)
        yield Table("cells", "Every cell of the map (nats)", every, folded=True)
        yield map_methods(dataset, Rule.of(dataset.attrs).in_words())
    yield numerical_checks(dataset)


def _weights(dataset: xr.Dataset) -> Table:
    """Tabulate each contrast's weights, with a row for each question and a column for each construction."""
    table = dataset["contrast_weight"].transpose("contrast", "question", "construction").to_series().unstack(sort=False)
    caption = "Each contrast's weights on E, scaled so that their absolute values sum to 1"
    return Table("contrast-weights", caption, table.reset_index(allow_duplicates=True), digits=3)


def _overlaps(dataset: xr.Dataset) -> Iterator[Part]:
    """Give notice of any two contrasts whose weights are not orthogonal.

    V4's all are. A user's may not be, as after dropping a construction.
    """
    weights = {name: dataset["contrast_weight"].sel(contrast=name) for name in dataset["contrast"].values}
    pairs = [f"{a} and {b}" for a, b in itertools.combinations(weights, 2) if abs(weights[a].dot(weights[b])) > 1e-9]
    if pairs:
        yield Notice(f"These weights are not orthogonal, so one's effect also shows in the other: {'; '.join(pairs)}.")


def _intervals(dataset: xr.Dataset, *dims: str) -> pd.DataFrame:
    """Tabulate the effect's mean and interval by `dims`, which are by default the contrast and the estimate."""
    ends = xr.Dataset({end: dataset[f"effect_{end}"] for end in ("mean", "low", "high")})
    return frame(ends, *(dims or ("contrast", "estimate")))
