"""Surprisal results in words and tables."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd
import xarray as xr

from ..phrases import PEAK
from ..sections import Methods, Notice, Part, Plot, Table, frame, how, numerical_checks

_INTERVALS = "Intervals are 95% percentile intervals from 10,000 resamples of the items, seed 0."


def _conventions(dataset: xr.Dataset) -> str:
    bos = dataset.attrs["bos"]
    return (
        "Surprisal is in nats (divide by ln 2 for bits), summed over a word's tokens and its punctuation. "
        + (
            "No BOS was added, so first words have no value"
            if bos == "none"
            else f"Each sentence followed the BOS {bos}"
        )
        + f", with {'a' if dataset.attrs['leading_space'] == 'yes' else 'no'} space before the first word."
    )


def _table(dataset: xr.Dataset, name: str, *dims: str) -> pd.DataFrame:
    return frame(xr.Dataset({end: dataset[f"{name}_{end}"] for end in ("items", "mean", "low", "high")}), *dims)


def words(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    yield _conventions(dataset)
    if "cost" in dataset:
        caption = "Garden-path cost (nats) at the disambiguating word (offset 0) and after it, with 95% intervals"
        yield Table("cost", caption, _table(dataset, "cost", "construction", "offset"))
        lacking = frame(
            (dataset["present"] & dataset["cost"].isnull()).rename("lacking"), "construction", "item", "offset"
        )
        if names := [f"{r.construction} item {r.item} at +{r.offset}" for r in lacking.query("lacking").itertuples()]:
            yield Notice(f"Left out, since the sentences end or differ there: {', '.join(names)}.")
        if full:
            yield Plot("garden_path_cost", "Ambiguous less unambiguous surprisal. Small points are items.", dataset)
            rows = frame(dataset[["sentence", "critical_surprisal"]], "construction", "item", "ambiguity").dropna()
            yield Table("sentences", "Each sentence's disambiguating word (nats)", rows, folded=True)
    if "region_surprisal" in dataset:
        caption = "Surprisal by region (nats), with 95% intervals. An empty region has 0."
        yield Table("regions", caption, _table(dataset, "region", "region", "condition"))
        if full:
            yield Plot("region_surprisal", "Mean surprisal by region, with 95% intervals over items.", dataset)
    yield numerical_checks(dataset)
    if full:
        yield Methods("Methods: surprisal", f"{how(dataset)} {_conventions(dataset)} {_INTERVALS}")


def patches(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    yield _conventions(dataset)
    if dataset.attrs["left_out"] != "none":
        yield Notice(
            "Pairs that cannot be aligned, and are left out:\n- " + dataset.attrs["left_out"].replace("\n", "\n- ")
        )
    cells = _table(dataset, "effect", "construction", "words_before", "layer", "estimate")
    caption = "Surprisal saved by the unambiguous sentence's state (nats), with 95% intervals"
    is_map = dataset.sizes["layer"] > 3
    if is_map:
        cross = cells.query("estimate == 'cross'")
        peaks = cross.loc[
            cross["mean"].abs().groupby([cross["construction"], cross["words_before"]], sort=False).idxmax()
        ]
        yield Table("peaks", f"{caption}, at the block with the largest cross effect", peaks)
        yield PEAK
    if full or not is_map:
        yield Table("effects", caption, cells, folded=is_map)
    if full:
        yield Plot("surprisal_patches", "Each patch at a word's last token, with 95% intervals over items.", dataset)
    yield numerical_checks(dataset)
    if full:
        yield Methods(
            "Methods: patches",
            f"{how(dataset)} We patched the output of each zero-based block at the last token of a word before the "
            "disambiguating one, in both directions between the unambiguous sentence and the same with its extra "
            "tokens removed and all other position ids preserved. Controls were the identity and one seeded random "
            f"direction of the cross patch's L2 norm. Directions were averaged, gap-to-clean reversed. {_INTERVALS}",
        )
