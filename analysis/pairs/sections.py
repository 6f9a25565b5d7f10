"""Results on minimal pairs in words and tables. With `full` false, only what suits a terminal."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from .. import foregone, stamps, subspaces
from ..stats.intervals import supplementary
from ..wording.parts import (
    Methods,
    Notice,
    Part,
    Plot,
    Table,
    frame,
    map_methods,
    methods_opening,
    numerical_checks,
    what_is_patched,
)
from ..wording.phrases import PEAK, SPACES, rounding_noise, site_name, weights_in_words, with_spaces_shown
from . import outcomes
from .effects import ACCURACY, CONDITIONS, EFFECT, OVERALL, SHARE
from .families import units_of
from .intervals import Rule

_MOST_ROWS = 2_000  # in a folded table
_MOST_FOR_SUPPLEMENT = 200  # families
_MOST_EXAMPLES = 6  # pairs
_LONGEST_EXAMPLE = 400  # characters
# Each variable's heading in a table.
_EFFECT = dict(zip(EFFECT, ("mean", "low", "high"), strict=True))
_SHARE = dict(zip(SHARE, ("share", "low", "high"), strict=True))
_ACCURACY = dict(zip(ACCURACY, ("accuracy", "low", "high"), strict=True))
_SCORING = "Each answer was scored as the sum of its tokens' log probabilities."


def development(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """The gate: each model's counts and, in full, examples, the margins and the methods."""
    for number, model in enumerate(dataset["model"].values, 1):
        yield from _gate_of_model(dataset.sel(model=model, drop=True), model, number, full)
    if full:
        yield _examples(dataset)
        yield Plot("pair_margins", "Each prompt's margin. One to the right of zero prefers its own answer.", dataset)
        yield numerical_checks(dataset)
        yield Methods(
            "Methods: the gate",
            f"The gate used {_size(dataset)} set aside for development, and required "
            f"{dataset.attrs['gate_fraction']:.0%} of each construction's prompts to prefer their own answer; "
            "ties failed.",
            (methods_opening(dataset), _SCORING),
        )


def _gate_of_model(scores: xr.Dataset, model: str, number: int, full: bool) -> Iterator[Part]:
    """One model's counts by construction and, in full, the prompts that it got wrong. `number` names its tables."""
    counts = {"prompts": "prompts", "prompts_correct": "right", "prompts_required": "needed"}
    table = _table(scores, counts, "stratum").rename(columns={"stratum": "construction"})
    table["gate"] = np.where(scores["stratum_passed"], "pass", "FAIL")
    verdict = "PASSED" if scores["passed"] else "FAILED"
    yield Table(f"gate-{number}", f"Gate {verdict} for {model}. Prompts that prefer their own answer.", table)
    mass = xr.apply_ufunc(np.exp, scores["baseline_logp"]).sum("candidate").median().item()
    base, source = (scores["margin"] > 0).mean("pair").values
    yield (
        f"{base:.0%} of base prompts and {source:.0%} of source prompts were answered rightly. "
        f"The two answers held a median {mass:.1%} of the probability."
    )
    wrong = _table(scores, {"prompt": "prompt", "margin": "margin"}, "pair", "condition").query("margin <= 0")
    if full and len(wrong):
        caption = f"The {min(len(wrong), _MOST_ROWS)} prompts that {model} got most wrong (nats)"
        yield Table(f"wrong-{number}", caption, wrong.nsmallest(_MOST_ROWS, "margin"), folded=True)


def patching(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """A result at named sites: a table for each measure and, in full, figures, supplements and the methods."""
    dims = "contrast", "estimate"
    yield f"{_size(dataset)}, patched in both directions. {_sign(dataset)}"
    effects = _table(dataset, {"families": "families"} | _EFFECT, *dims)
    yield Table("contrasts", f"Effects in {_effect_units(dataset)}, with 95% intervals over families", effects)
    yield from rounding_noise(dataset)
    yield from _too_few(dataset)
    if full:
        yield Plot("forest", "Every contrast with its controls. Small points are families.", dataset)
    shares = _table(dataset.sel(estimate=["cross", "random"]), _SHARE, *dims).dropna(subset="share")
    yield Table("recovered", "Share recovered: the effect over what the donor's whole prompt gives", shares)
    accuracies = _table(dataset.drop_sel(estimate="cross_minus_random"), _ACCURACY, *dims).dropna(subset="accuracy")
    caption = "Interchange accuracy: how often the patched model prefers the donor's answer. Identity is the base rate"
    yield Table("interchange", caption, accuracies)
    if "transfer_mean" in dataset and dataset.sizes["stratum"] > 1:
        yield from _transfer(dataset, full)
    yield numerical_checks(dataset)
    if full:
        yield from _supplement(dataset)
        yield _examples(dataset)
        yield from _patching_methods(dataset)


def _transfer(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """How a subspace that was fitted on one construction does in each."""
    ends = {f"transfer_{end}": end for end in ("mean", "low", "high")}
    table = _table(dataset, ends, "fitted_on", "stratum")
    table = table.rename(columns={"fitted_on": "fitted on", "stratum": "scored on"})
    caption = f"Transfer between constructions ({_effect_units(dataset)}), with 95% intervals over families"
    yield Table("transfer", caption, table)
    if full:
        yield Plot("transfer_matrix", "Each cell is scored on families that its subspace was not fitted on.", dataset)


def _patching_methods(dataset: xr.Dataset) -> Iterator[Part]:
    """What was done at the sites, and the method's limits."""
    attrs = dataset.attrs
    controls = "a seeded random direction matched to the L2 norm of the change to the donor's state"
    caveats = " ".join([*rounding_noise(dataset), "No pair was excluded."])
    yield Methods(
        f"Methods: the {attrs['title'].lower()}",
        f"In {_size(dataset)} ({attrs['split']}) we patched {attrs['sites']} with the "
        "other prompt's unpatched state, in both directions. A site is a region's last token, in each prompt's own "
        "tokens, at a zero-based block: its output or, after a point, its attention, its MLP or one head. Controls "
        f"were the identity, and {subspaces.CONTROLS if 'subspace' in attrs else controls}. "
        f"The effect is the change in {outcomes.of(dataset).formula}, averaged over a family's pairs "
        f"and directions. {Rule.of(attrs).in_words()} {caveats} The analysis is {stamps.evidence(attrs)}.",
        (methods_opening(dataset), _SCORING),
    )
    limits = (
        "A whole state carries everything in which two prompts differ, not only the feature that they were written "
        "to vary. Each family's random direction is fixed, so intervals leave out uncertainty over seeds. Every "
        "contrast is reported, and its 95% interval has no adjustment for multiplicity."
    )
    if attrs["materials"] == "shipped":
        limits = f"The shipped pairs are model-written and have not been validated by people. {limits}"
    yield Methods("Limits of the method", limits)


def _examples(dataset: xr.Dataset) -> Table:
    """A table of the first pair of each construction, and of the pairs after them if that makes fewer than three."""
    constructions = pd.Series(dataset["construction"].values)
    place_in_construction = constructions.groupby(constructions).cumcount()
    count = min(max(constructions.nunique(), 3), _MOST_EXAMPLES)
    shown = place_in_construction.sort_values(kind="stable").index[:count]
    rows = []
    for index in sorted(shown):
        pair = dataset.isel(pair=index)
        for condition in CONDITIONS:
            prompt = pair["prompt"].sel(condition=condition).item()
            answer = pair["answer"].sel(candidate=condition).item()
            if len(prompt) > _LONGEST_EXAMPLE:
                prompt = f"{prompt[: _LONGEST_EXAMPLE // 2]}…{prompt[-_LONGEST_EXAMPLE // 2 :]}"
            rows.append((pair["pair"].item(), condition, with_spaces_shown(prompt), with_spaces_shown(answer)))
    table = pd.DataFrame(rows, columns=["pair", "condition", "prompt", "answer"])
    return Table("examples", f"Some pairs, as the model read them. {SPACES}", table)


def _supplement(dataset: xr.Dataset) -> Iterator[Part]:
    """Other tests of each contrast that has neither too few families for them nor too many."""
    found = []
    for contrast in dataset["contrast"].values.tolist():
        if 2 <= dataset["families"].sel(contrast=contrast) <= _MOST_FOR_SUPPLEMENT:
            by_family = dataset["family_effect"].sel(contrast=[contrast]).dropna("family_name")
            found.append(supplementary(by_family, dim="family_name"))
    if found:
        yield "A plain t interval, a sign-flip test and the mean without each family follow, as supplements."
        table = _with_weights(dataset, frame(xr.concat(found, "contrast"), "contrast", "estimate"))
        caption = f"95% t interval, sign-flip p and leave-one-family-out range ({_effect_units(dataset)})"
        yield Table("supplementary", caption, table, folded=True)


def patch_map(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """A map: its strongest sites and, in full, its heatmaps, its cells and the methods."""
    site_dims = [dim for dim in ("region", "layer", "head") if dim in dataset.dims]
    yield (
        f"{_size(dataset)}. Each patch replaced {what_is_patched(dataset)}, at a region's last token. {_sign(dataset)}"
    )
    pairs_by_region = (dataset["site_position"] >= 0).all("condition").sum("pair").to_series()
    for region, count in pairs_by_region.items():
        if count < dataset.sizes["pair"]:
            yield Notice(f"Only {count} of these pairs have the region {region}.")
    columns = _EFFECT | {"share_recovered": "share recovered", "interchange_accuracy": "interchange accuracy"}
    caption = f"Each region's largest overall effects ({_effect_units(dataset)}), with 95% intervals over families"
    yield Table("top-sites", caption, _top_sites(dataset, columns, site_dims))
    yield from rounding_noise(dataset)
    if foregone.of(dataset).isin([*foregone.MARKS]).any():
        yield "Sites whose outcome is known beforehand are left out of that table, and are marked in the figure."
    yield f"{PEAK} To test a site, give it to `confirm --site`, which scores unseen families."
    if full:
        shown = dataset.sel(contrast=[OVERALL]) if "head" in site_dims else dataset
        yield Plot("map_heatmaps", "The cross patch's effect at each region's last token, block by block.", shown)
        if shown["effect_mean"].size > _MOST_ROWS:
            shown = shown.sel(contrast=[OVERALL])
        cells = _table(shown, columns, "contrast", "estimate", *site_dims)
        yield Table("cells", f"The map's cells ({_effect_units(dataset)})", cells, folded=True)
        yield map_methods(dataset, Rule.of(dataset.attrs).in_words())
    yield numerical_checks(dataset)


def _top_sites(dataset: xr.Dataset, columns: dict[str, str], site_dims: list[str]) -> pd.DataFrame:
    """Each region's sites with the largest overall effects, leaving out those whose result is known beforehand."""
    cross = dataset.sel(contrast=OVERALL, estimate="cross", drop=True)
    cells = _table(cross, columns, *site_dims)
    cells["site"] = [site_name(dataset, *place) for place in cells[site_dims].itertuples(index=False)]
    is_open = frame(foregone.open_cells(dataset, cross["effect_mean"]), *site_dims)["effect_mean"].notna()
    ranked = cells[is_open].sort_values("mean", key=abs, ascending=False, kind="stable")
    top = ranked.groupby("region").head(12 if "head" in site_dims else 3)
    region_order = list(dataset["region"].values)
    top = top.sort_values("region", key=lambda regions: regions.map(region_order.index), kind="stable")
    if "subspace" not in dataset.attrs:
        return top[["site", *columns.values()]]
    controls = dataset["effect_mean"].sel(contrast=OVERALL, estimate=["random", "whole", "selectivity"])
    beside = frame(controls.to_dataset("estimate"), *site_dims).drop(columns=site_dims)
    return top[["site", *_EFFECT.values()]].join(beside)


def _too_few(dataset: xr.Dataset) -> Iterator[Part]:
    """A notice of the contrasts that have too few families for an interval."""
    names = dataset["contrast"].values[dataset["families"].values < 2].tolist()
    if names:
        yield Notice(f"No interval for {', '.join(names)}: fewer than two families have all that the contrast needs.")


def _size(dataset: xr.Dataset) -> str:
    return f"{dataset.sizes['pair']} pairs in {len(set(units_of(dataset)))} families"


def _sign(dataset: xr.Dataset) -> str:
    return f"A positive effect moves the {outcomes.of(dataset).quantity} toward the donor's answer."


def _effect_units(dataset: xr.Dataset) -> str:
    return outcomes.of(dataset).units


def _table(dataset: xr.Dataset, columns: dict[str, str], *dims: str) -> pd.DataFrame:
    """A table with a row for each cell along `dims`. `columns` has its variables, each with its heading."""
    return _with_weights(dataset, frame(dataset[[*columns]], *dims).rename(columns=columns))


def _with_weights(dataset: xr.Dataset, table: pd.DataFrame) -> pd.DataFrame:
    """Put each contrast's weights beside its name, if the study file defines any contrasts."""
    if "contrast" not in table:
        return table
    weights = {name: weights_in_words(dataset, name) for name in table["contrast"].unique()}
    if any(weights.values()):
        table.insert(table.columns.get_loc("contrast") + 1, "weights", table["contrast"].map(weights))
    return table
