"""Any surprisal.nc with both its lists and its grids, whichever of them the file holds."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from . import layout, measures


def whole(dataset: xr.Dataset) -> xr.Dataset:
    """Add whichever a result lacks: the lists along `row` and `pair`, or the grids over construction and item."""
    is_format_1 = "row" not in dataset.dims and ("word_surprisal" in dataset or "suite_word_surprisal" in dataset)
    if is_format_1:
        return _with_lists(dataset)
    if "pair_cost" in dataset and "present" not in dataset:
        return dataset.assign(layout.grids(dataset))
    return dataset


class _Texts:
    """The texts of a format 1 file, as they are gathered from its grids."""

    def __init__(self) -> None:
        self.words: list[list[str]] = []
        self.surprisal: list[np.ndarray] = []
        self.columns: dict[str, list[Any]] = {}

    def add(self, words: np.ndarray, surprisal: np.ndarray, **labels: Any) -> int:
        """Add one text without its padding, and give its number."""
        unpadded = [str(word) for word in words if word]
        self.words.append(unpadded)
        self.surprisal.append(surprisal[: len(unpadded)])
        for name, label in labels.items():
            self.columns.setdefault(name, []).append(str(label))
        return len(self.words) - 1


def _with_lists(old: xr.Dataset) -> xr.Dataset:
    """Rebuild the lists from format 1's grids. It has no corrected surprisal, entropy or token count: those are NaN."""
    texts = _Texts()
    found = xr.Dataset()
    if "suite_word" in old:
        found["suite_text"] = ("item", "condition"), _gather_suite(old, texts)
    if "present" in old:
        found = found.assign(_gather_pairs(old, texts))
    surprisal = np.concatenate(texts.surprisal)
    scores = dict.fromkeys(layout.WORD_VALUES, surprisal * np.nan) | {"surprisal": surprisal}
    words = layout.of_words(texts.words, (texts.columns, {}))
    new = old.assign(found).assign(words).assign(layout.variables(**scores))
    return new.assign({name: summary for name, summary in measures.summarise(new).items() if name not in old})


def _gather_suite(old: xr.Dataset, texts: _Texts) -> np.ndarray:
    """Add a suite's texts, and give their numbers by item and condition."""
    words = old["suite_word"].values
    surprisal = old["suite_word_surprisal"].values
    numbers = np.zeros(words.shape[:2], int)
    for row, column in np.ndindex(numbers.shape):
        labels = {"item_number": old["item"].values[row], "condition_name": old["condition"].values[column]}
        numbers[row, column] = texts.add(words[row, column], surprisal[row, column], **labels)
    return numbers


def _gather_pairs(old: xr.Dataset, texts: _Texts) -> xr.Dataset:
    """Give the variables along `pair`. The pairs' texts are added, unless they are a suite's and so there already."""
    in_suite = {tuple(words): number for number, words in enumerate(texts.words)}
    cells = np.nonzero(old["present"].values)
    constructions = old["construction"].values[cells[0]].tolist()
    items = old["item"].values[cells[1]].tolist()
    # Each of these is by pair and ambiguity, and the first two by word as well.
    words = old["word"].values[cells]
    surprisal = old["word_surprisal"].values[cells]
    positions = old["critical_position"].values[cells]
    numbers = np.zeros_like(positions)
    for pair, side in np.ndindex(positions.shape):
        if in_suite:
            numbers[pair, side] = in_suite[tuple(filter(None, words[pair, side]))]
        else:
            labels = {"item": items[pair], "construction": constructions[pair], "ambiguity": layout.AMBIGUITY[side]}
            numbers[pair, side] = texts.add(words[pair, side], surprisal[pair, side], **labels)

    def at_disambiguator(by_word: np.ndarray) -> np.ndarray:
        return np.take_along_axis(by_word, positions[..., None], -1)[..., 0]

    pairs = layout.of_pairs(
        list(zip(constructions, items, strict=True)),
        pair_text=numbers,
        pair_position=positions,
        pair_word=at_disambiguator(words),
        pair_surprisal=at_disambiguator(surprisal),
        pair_corrected_surprisal=at_disambiguator(surprisal) * np.nan,
    )
    return pairs.drop_vars(["construction", "item"])
