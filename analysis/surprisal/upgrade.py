"""The first surprisal.nc held only grids. This adds the lists, from which everything is now read."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from . import layout, measures


class _Texts:
    """A file's texts, as they are gathered from its grids."""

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


def whole(old: xr.Dataset) -> xr.Dataset:
    """Add the lists to a result that lacks them. Its corrected surprisal, entropy and token counts are NaN."""
    if layout.Contents.of(old).has_words or not ("word_surprisal" in old or "suite_word_surprisal" in old):
        return old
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
