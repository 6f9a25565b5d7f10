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
    how,
    map_methods,
    numerical_checks,
    what_is_patched,
)
from ..wording.phrases import PEAK, SPACES, site_name, weights_in_words, with_spaces_shown
from .effects import CONDITIONS, OVERALL
from .families import units_of
from .intervals import Rule

_MOST_ROWS, _MOST_FOR_SUPPLEMENT = 2_000, 200  # in a folded table; families
_MOST_EXAMPLES, _LONGEST_EXAMPLE = 6, 400  # pairs; characters
_EFFECT = {"effect_mean": "mean", "effect_low": "low", "effect_high": "high"}
_SHARE = {"share_recovered": "share", "share_recovered_low": "low", "share_recovered_high": "high"}
_ACCURACY = {"interchange_accuracy": "accuracy", "interchange_accuracy_low": "low", "interchange_accuracy_high": "high"}
_SCORING = "Each answer was scored as the sum of its tokens' log probabilities."
_SIGN = "A positive effect moves the log odds toward the donor's answer."


def development(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    for number, model in enumerate(dataset["model"].values, 1):
        own = dataset.sel(model=model, drop=True)
        counts = {"prompts": "prompts", "prompts_correct": "right", "prompts_required": "needed"}
        table = _table(own, counts, "stratum").rename(columns={"stratum": "construction"})
        table["gate"] = np.where(own["stratum_passed"], "pass", "FAIL")
        outcome = "PASSED" if own["passed"] else "FAILED"
        yield Table(f"gate-{number}", f"Gate {outcome} for {model}. Prompts that prefer their own answer.", table)
        mass = xr.apply_ufunc(np.exp, own["baseline_logp"]).sum("candidate").median().item()
        base, source = (own["margin"] > 0).mean("pair").values
        yield (
            f"{base:.0%} of base prompts and {source:.0%} of source prompts were answered rightly. "
            f"The two answers held a median {mass:.1%} of the probability."
        )
        wrong = _table(own, {"prompt": "prompt", "margin": "margin"}, "pair", "condition").query("margin <= 0")
        if full and len(wrong):
            caption = f"The {min(len(wrong), _MOST_ROWS)} prompts that {model} got most wrong (nats)"
            yield Table(f"wrong-{number}", caption, wrong.nsmallest(_MOST_ROWS, "margin"), folded=True)
    if full:
        yield _examples(dataset)
        yield Plot("pair_margins", "Each prompt's margin. One to the right of zero prefers its own answer.", dataset)
        yield numerical_checks(dataset)
        yield Methods(
            "Methods: the gate",
            f"The gate used {_size(dataset)} set aside for development, and required "
            f"{dataset.attrs['gate_fraction']:.0%} of each construction's prompts to prefer their own answer; "
            "ties failed.",
            (how(dataset), _SCORING),
        )


def patching(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    attrs, dims = dataset.attrs, ("contrast", "estimate")
    yield f"{_size(dataset)}, patched in both directions. {_SIGN}"
    table = _table(dataset, {"families": "families"} | _EFFECT, *dims)
    yield Table("contrasts", "Effects in nats, with 95% intervals over families", table)
    yield from _too_few(dataset)
    if full:
        yield Plot("forest", "Every contrast with its controls. Small points are families.", dataset)
    caption = "Share recovered: the effect over what the donor's whole prompt gives"
    yield Table(
        "recovered", caption, _table(dataset.sel(estimate=["cross", "random"]), _SHARE, *dims).dropna(subset="share")
    )
    caption = "Interchange accuracy: how often the patched model prefers the donor's answer. Identity is the base rate"
    kinds = dataset.drop_sel(estimate="cross_minus_random")
    yield Table("interchange", caption, _table(kinds, _ACCURACY, *dims).dropna(subset="accuracy"))
    if "transfer_mean" in dataset and dataset.sizes["stratum"] > 1:
        ends = {f"transfer_{end}": end for end in ("mean", "low", "high")}
        table = _table(dataset, ends, "fitted_on", "stratum").rename(
            columns={"fitted_on": "fitted on", "stratum": "scored on"}
        )
        yield Table("transfer", "Transfer between constructions (nats), with 95% intervals over families", table)
        if full:
            yield Plot(
                "transfer_matrix", "Each cell is scored on families that its subspace was not fitted on.", dataset
            )
    yield numerical_checks(dataset)
    if not full:
        return
    controls = "a seeded random direction matched to the L2 norm of the change to the donor's state"
    yield from _supplement(dataset)
    yield _examples(dataset)
    yield Methods(
        f"Methods: the {attrs['title'].lower()}",
        f"In {_size(dataset)} ({attrs['split']}) we patched {attrs['sites']} with the "
        "other prompt's unpatched state, in both directions. A site is a region's last token, in each prompt's own "
        "tokens, at a zero-based block: its output or, after a point, its attention, its MLP or one head. Controls "
        f"were the identity, and {subspaces.CONTROLS if 'subspace' in attrs else controls}. "
        "The effect is the change in log p(donor's answer) − log p(recipient's answer), averaged over a family's pairs "
        f"and directions. {Rule.of(attrs).in_words()} No pair was excluded. The analysis is {stamps.evidence(attrs)}.",
        (how(dataset), _SCORING),
    )
    yield Methods(
        "Limits of the method",
        "The shipped pairs are model-written and have not been validated by people. "
        * (attrs["materials"] == "shipped")
        + "A whole state carries everything in which two prompts differ, not only the feature that they were written "
        "to vary. Each family's random direction is fixed, so intervals leave out uncertainty over seeds. Every "
        "contrast is reported, and its 95% interval has no adjustment for multiplicity.",
    )


def _examples(dataset: xr.Dataset) -> Table:
    """The first pair of each construction, and the pairs after them if there are few."""
    constructions = pd.Series(dataset["construction"].values)
    rank = constructions.groupby(constructions).cumcount()
    shown = rank.sort_values(kind="stable").index[: min(max(constructions.nunique(), 3), _MOST_EXAMPLES)]
    rows = []
    for index in sorted(shown):
        pair = dataset.isel(pair=index)
        for condition in CONDITIONS:
            prompt, answer = (
                pair["prompt"].sel(condition=condition).item(),
                pair["answer"].sel(candidate=condition).item(),
            )
            if len(prompt) > _LONGEST_EXAMPLE:
                prompt = f"{prompt[: _LONGEST_EXAMPLE // 2]}…{prompt[-_LONGEST_EXAMPLE // 2 :]}"
            rows.append((pair["pair"].item(), condition, with_spaces_shown(prompt), with_spaces_shown(answer)))
    table = pd.DataFrame(rows, columns=["pair", "condition", "prompt", "answer"])
    return Table("examples", f"Some pairs, as the model read them. {SPACES}", table)


def _supplement(dataset: xr.Dataset) -> Iterator[Part]:
    names = [own.item() for own in dataset["contrast"] if 2 <= dataset["families"].loc[own] <= _MOST_FOR_SUPPLEMENT]
    found = [
        supplementary(dataset["family_effect"].sel(contrast=[name]).dropna("family_name"), dim="family_name")
        for name in names
    ]
    if found:
        yield "A plain t interval, a sign-flip test and the mean without each family follow, as supplements."
        table = _with_weights(dataset, frame(xr.concat(found, "contrast"), "contrast", "estimate"))
        yield Table(
            "supplementary", "95% t interval, sign-flip p and leave-one-family-out range (nats)", table, folded=True
        )


def patch_map(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    site = [dim for dim in ("region", "layer", "head") if dim in dataset.dims]
    yield f"{_size(dataset)}. Each patch replaced {what_is_patched(dataset)}, at a region's last token. {_SIGN}"
    for region, count in (dataset["site_position"] >= 0).all("condition").sum("pair").to_series().items():
        if count < dataset.sizes["pair"]:
            yield Notice(f"Only {count} of these pairs have the region {region}.")
    columns = _EFFECT | {"share_recovered": "share recovered", "interchange_accuracy": "interchange accuracy"}
    cells = _table(dataset.sel(contrast=OVERALL, estimate="cross", drop=True), columns, *site)
    names = [site_name(dataset, *place) for place in cells[site].itertuples(index=False)]
    open_cells = frame(
        foregone.open_cells(dataset, dataset["effect_mean"].sel(contrast=OVERALL, estimate="cross")), *site
    )
    ranked = cells.assign(site=names)[open_cells["effect_mean"].notna()].sort_values(
        "mean", key=abs, ascending=False, kind="stable"
    )
    top = ranked.groupby("region").head(12 if "head" in site else 3)
    top = top.sort_values("region", key=lambda own: own.map([*dataset["region"].values].index), kind="stable")
    top = top[["site", *columns.values()]]
    if "subspace" in dataset.attrs:
        beside = dataset["effect_mean"].sel(contrast=OVERALL, estimate=["random", "whole", "selectivity"])
        top = top[["site", *_EFFECT.values()]].join(frame(beside.to_dataset("estimate"), *site).drop(columns=site))
    yield Table("top-sites", "Each region's largest overall effects (nats), with 95% intervals over families", top)
    if foregone.of(dataset).isin([*foregone.MARKS]).any():
        yield "Sites whose outcome is known beforehand are left out of that table, and are marked in the figure."
    yield f"{PEAK} To test a site, give it to `confirm --site`, which scores unseen families."
    if full:
        shown = dataset.sel(contrast=[OVERALL]) if "head" in site else dataset
        yield Plot("map_heatmaps", "The cross patch's effect at each region's last token, block by block.", shown)
        shown = shown if shown["effect_mean"].size <= _MOST_ROWS else shown.sel(contrast=[OVERALL])
        yield Table(
            "cells", "The map's cells (nats)", _table(shown, columns, "contrast", "estimate", *site), folded=True
        )
        yield map_methods(dataset, Rule.of(dataset.attrs).in_words())
    yield numerical_checks(dataset)


def _too_few(dataset: xr.Dataset) -> Iterator[Part]:
    if names := dataset["contrast"].values[dataset["families"].values < 2].tolist():
        yield Notice(f"No interval for {', '.join(names)}: fewer than two families have all that the contrast needs.")


def _size(dataset: xr.Dataset) -> str:
    return f"{dataset.sizes['pair']} pairs in {len(set(units_of(dataset)))} families"


def _table(dataset: xr.Dataset, columns: dict[str, str], *dims: str) -> pd.DataFrame:
    return _with_weights(dataset, frame(dataset[[*columns]], *dims).rename(columns=columns))


def _with_weights(dataset: xr.Dataset, table: pd.DataFrame) -> pd.DataFrame:
    """With each contrast's weights beside its name, if the study file has contrasts of its own."""
    if "contrast" not in table:
        return table
    weights = {name: weights_in_words(dataset, name) for name in table["contrast"].unique()}
    if any(weights.values()):
        table.insert(table.columns.get_loc("contrast") + 1, "weights", table["contrast"].map(weights))
    return table
