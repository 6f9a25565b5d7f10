"""Surprisal results in words and tables. With `full` false, only what suits a terminal."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from ..stats.intervals import Rule
from ..wording.parts import Methods, Notice, Part, Plot, Table, frame, methods_opening, numerical_checks
from ..wording.phrases import PEAK, first_few, listed
from .layout import Contents, by_pair, critical_rows, each_model
from .measures import before_the_last_block, first_word_differences
from .words import of_pairs

_CORRECTION = (
    "Corrected values allow for where words end, after Pimentel and Meister (2024) and Oh and Schuler (2024): a word's "
    "probability is multiplied by that of a word boundary after it, and divided by that of one before it."
)
_MOST_ROWS = 108  # of a table that is not folded
_MOST_NAMED = 12  # items in a notice
_MOST_LEFT_OUT = 36  # pairs of texts in the notice of those that cannot be compared
_MOST_DRAWN = 12  # constructions in a plot


def _conventions(dataset: xr.Dataset) -> str:
    """Say how surprisal was scored: its units, any BOS, and any space before the first word."""
    bos = dataset.attrs["bos"]
    opening = "No BOS was added, so first words have no value" if bos == "none" else f"Each text followed the BOS {bos}"
    return (
        f"Surprisal is in nats (divide by ln 2 for bits), summed over a word's tokens and its punctuation. {opening}, "
        f"with {'a' if dataset.attrs['leading_space'] == 'yes' else 'no'} space before the first word."
    )


def _intervals(dataset: xr.Dataset) -> str:
    """Say how the intervals were made."""
    rule = Rule.of(dataset.attrs)
    if rule.is_studentised and "accuracy_mean" in dataset:
        return f"{rule.in_words('items')} A share has Wilson's interval, with t in place of z."
    return rule.in_words("items")


def _table(dataset: xr.Dataset, name: str, *dims: str, with_corrected: bool = False) -> pd.DataFrame:
    """Tabulate the variables `name`_items, _mean, _low and _high, by `dims`, and by model if there are several.

    `with_corrected` adds the values that are corrected for where words end, if there are any.
    """
    columns = {end: dataset[f"{name}_{end}"] for end in ("items", "mean", "low", "high") if f"{name}_{end}" in dataset}
    if with_corrected and dataset[f"corrected_{name}_mean"].notnull().any():
        columns |= {f"corrected_{end}": dataset[f"corrected_{name}_{end}"] for end in ("mean", "low", "high")}
    if Contents.of(dataset).has_models:
        dims = ("model", *dims)
    return frame(xr.Dataset(columns), *dims)


def _sized(name: str, caption: str, table: pd.DataFrame, full: bool) -> Iterator[Part]:
    """Yield the table. A long one is folded in the report, and left out in a terminal."""
    is_long = len(table) > _MOST_ROWS
    if full or not is_long:
        yield Table(name, caption, table, folded=is_long)


def words(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """The sections of word-by-word scores, with those for pairs, a suite or paradigms if the input had them."""
    contents = Contents.of(dataset)
    yield _conventions(dataset)
    windows = [*_windows(dataset)]
    yield from windows
    for model, scores in each_model(dataset):
        names = scores["cut_texts"].item() if "cut_texts" in scores else ""
        if names:
            yield Notice(
                f"A token of {model} would span two regions or words, so those were tokenized apart, as the model "
                f"seldom sees them: {listed(names.split(', '), _MOST_NAMED)}."
            )
    if contents.has_pairs:
        yield from _costs(dataset, full)
    if "region_surprisal" in dataset:
        yield from _suite(dataset, contents, full)
    if contents.has_judged:
        yield from _left_out(dataset)
        caption = "Share of pairs whose good sentence is the likelier, with 95% intervals"
        yield from _sized("accuracy", caption, _table(dataset, "paradigm", "paradigm"), full)
        if full:
            yield Plot("paradigm_accuracy", f"{caption}.", dataset)
    if full:
        yield Plot("surprisal_by_word", "The opening words of the first text.", dataset)
    yield numerical_checks(dataset)
    if full:
        corrected = [_CORRECTION] if dataset["corrected_surprisal"].notnull().any() else []
        text = " ".join([_conventions(dataset), *corrected, *windows, _intervals(dataset)])
        yield Methods("Methods: surprisal", text, [methods_opening(dataset)])


def _left_out(dataset: xr.Dataset) -> Iterator[Part]:
    """Give notice of the judged pairs that cannot be compared with no BOS."""
    if dataset.attrs["bos"] != "none":
        return
    if "judged_surprisal" not in dataset:  # in formats 1 and 2
        yield Notice("With no BOS, this accuracy leaves out first words even where they differ. Score the file again.")
        return
    for model, scores in each_model(dataset):
        is_left_out = np.isnan(scores["judged_surprisal"].values[:, 0])
        good_texts = scores["judged_text"].values[is_left_out, 0]  # each bad text follows its good one
        if len(good_texts):
            names = [f"{text} and {text + 1}" for text in good_texts]
            yield Notice(
                f"With no BOS, {len(names)} of {scores.sizes['judged']} pairs cannot be compared on {model}, since "
                f"their first tokens differ. They are left out: the texts {'; '.join(names[:_MOST_LEFT_OUT])}"
                f"{'; …' if len(names) > _MOST_LEFT_OUT else '.'}"
            )


def _windows(dataset: xr.Dataset) -> Iterator[str]:
    """A sentence for each model that read long texts in windows."""
    for model, scores in each_model(dataset):
        count = scores["windowed_texts"].item() if "window" in scores else 0
        if count:
            yield (
                f"{model} read {count} of the texts in windows of {scores['window'].item()} tokens, with a stride of "
                f"{scores['stride'].item()}. Each began with any BOS, and a token was scored in the first that had it."
            )


def _costs(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """The garden-path costs: their table and notices and, if `full`, their plot and each sentence."""
    caption = "Garden-path cost (nats) at the disambiguating word (offset 0) and after it, with 95% intervals"
    yield from _sized("cost", caption, _table(dataset, "cost", "construction", "offset", with_corrected=True), full)
    yield from _cost_notices(dataset)
    if full:
        shown, left_out = first_few(dataset, "construction", _MOST_DRAWN)
        yield Plot("garden_path_cost", f"Ambiguous less unambiguous surprisal. Dots are items.{left_out}", shown)
        values = by_pair(dataset)
        columns = {name: values[name][0] for name in ("critical_surprisal", "sentence")}
        table = of_pairs(dataset, xr.Dataset(columns))
        yield Table("sentences", "Each sentence's disambiguating word (nats)", table, folded=True)


def _cost_notices(dataset: xr.Dataset) -> Iterator[Part]:
    """Name the items that are compared on part of a word, and those that lack a cost, in the first model's scores."""
    _, scores = next(each_model(dataset))
    alone = (scores["pair_word"] != scores["row_word"][critical_rows(scores)]).any("ambiguity")
    table = of_pairs(scores, xr.Dataset({"cost": scores["pair_cost"], "alone": alone}))
    table["name"] = table["construction"] + " item " + table["item"].astype(str)
    names = table.query("alone and offset == 0")["name"].tolist()
    if names:
        yield Notice(
            f"The disambiguator is compared alone, without what is attached to it, in: {listed(names, _MOST_NAMED)}."
        )
    left_out = [f"{row.name} at +{row.offset}" for row in table[table["cost"].isna()].itertuples()]
    if left_out:
        yield Notice(f"Left out, since the sentences end or differ there: {listed(left_out, _MOST_NAMED)}.")


def _suite(dataset: xr.Dataset, contents: Contents, full: bool) -> Iterator[Part]:
    """A suite's predictions, and its surprisal by region."""
    caption = (
        f"Surprisal by region (nats): the {contents.metric} over its tokens, with 95% intervals. "
        f"An empty region has {'0' if contents.metric == 'sum' else 'none'}."
    )
    if "formula" in dataset:
        table = _table(dataset, "prediction", "prediction")
        table["formula"] = dataset["formula"].values[table["prediction"]]
        table["prediction"] = table["prediction"] + 1  # numbered from 1, for the reader
        yield Table("predictions", "Share of items for which each prediction holds, with 95% intervals", table)
    yield from _sized("regions", caption, _table(dataset, "region", "region", "condition"), full)
    if dataset.sizes["condition"] == 2 and not contents.has_pairs:
        yield from _first_words(dataset, full)
    if full:
        yield Plot("region_surprisal", "Mean surprisal by region, with 95% intervals over items.", dataset)


def _first_words(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """The difference between a suite's two conditions at each region's first word, if words have regions."""
    tables = {model: first_word_differences(scores) for model, scores in each_model(dataset)}
    table = pd.concat(tables, names=["model", None]).reset_index("model", drop=len(tables) == 1)
    if table.empty:
        return
    one, other = dataset["condition"].values
    caption = f"Cost at each region's first word (nats): {one} less {other}, with 95% intervals"
    yield from _sized("first-words", caption, table, full)
    yield "For the words after one of these, and for patches, give --ambiguous, --unambiguous and --critical-region."


def patches(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """The sections of surprisal patches. More than three blocks make a map, which is summed up by its peaks."""
    yield _conventions(dataset)
    if dataset.attrs["left_out"] != "none":
        yield Notice(
            "Pairs that cannot be aligned, and are left out:\n- " + dataset.attrs["left_out"].replace("\n", "\n- ")
        )
    cells = _table(dataset, "effect", "construction", "words_before", "layer", "estimate")
    caption = "Surprisal saved by the unambiguous sentence's state (nats), with 95% intervals"
    is_map = dataset.sizes["layer"] > 3
    if is_map:
        layers = before_the_last_block(dataset)["layer"].values
        cross = cells[(cells["estimate"] == "cross") & cells["layer"].isin(layers)]
        magnitudes = cross["mean"].abs().groupby([cross["construction"], cross["words_before"]], sort=False)
        peaks = cross.loc[magnitudes.idxmax()]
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
            "We patched the output of each zero-based block at the last token of a word before the "
            "disambiguating one, in both directions between the unambiguous sentence and the same with its extra "
            "tokens removed and all other position ids preserved. Controls were the identity and one seeded random "
            f"direction of the cross patch's L2 norm. Directions were averaged, gap-to-clean reversed. "
            f"{_intervals(dataset)}",
            [methods_opening(dataset)],
        )
