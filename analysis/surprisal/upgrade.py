"""Any surprisal.nc with both its lists and its grids, whichever of them the file holds."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from . import layout, measures


def whole(dataset: xr.Dataset) -> xr.Dataset:
    if "row" not in dataset.dims and {"word_surprisal", "suite_word_surprisal"} & {*dataset}:
        return _with_lists(dataset)
    return dataset.assign(layout.grids(dataset)) if "pair_cost" in dataset and "present" not in dataset else dataset


def _with_lists(old: xr.Dataset) -> xr.Dataset:
    """Format 1 has no corrected surprisal, entropy or token count, so those are NaN."""
    texts: list[list[str]] = []
    values: list[np.ndarray] = []
    columns: dict[str, list[Any]] = {}

    def add(words: np.ndarray, surprisal: np.ndarray, **labels: Any) -> int:
        texts.append([str(word) for word in words if word])
        values.append(surprisal[: len(texts[-1])])
        for name, label in labels.items():
            columns.setdefault(name, []).append(str(label))
        return len(texts) - 1

    found = xr.Dataset()
    if "suite_word" in old:
        words, surprisal = old["suite_word"].values, old["suite_word_surprisal"].values
        for (row, column), _ in np.ndenumerate(words[..., 0]):
            labels = {"item_number": old["item"].values[row], "condition_name": old["condition"].values[column]}
            add(words[row, column], surprisal[row, column], **labels)
        found["suite_text"] = ("item", "condition"), np.arange(len(texts)).reshape(words.shape[:2])
    if "present" in old:
        known, cells = {tuple(own): number for number, own in enumerate(texts)}, np.nonzero(old["present"].values)
        words, surprisal, at = (old[name].values[cells] for name in ("word", "word_surprisal", "critical_position"))
        pairs = [
            *zip(old["construction"].values[cells[0]].tolist(), old["item"].values[cells[1]].tolist(), strict=True)
        ]
        numbers = np.zeros_like(at)
        for (pair, side), _ in np.ndenumerate(at):
            labels = {"item": pairs[pair][1], "construction": pairs[pair][0], "ambiguity": layout.AMBIGUITY[side]}
            own = words[pair, side]
            numbers[pair, side] = (
                known[tuple(filter(None, own))] if known else add(own, surprisal[pair, side], **labels)
            )
        word, critical = (np.take_along_axis(own, at[..., None], -1)[..., 0] for own in (words, surprisal))
        lists = {"pair_word": word, "pair_surprisal": critical, "pair_corrected_surprisal": critical * np.nan}
        found = found.assign(
            layout.of_pairs(pairs, pair_text=numbers, pair_position=at, **lists).drop_vars(["construction", "item"])
        )
    plain = np.concatenate(values)
    scores = dict.fromkeys(layout.WORD_VALUES, plain * np.nan) | {"surprisal": plain}
    new = old.assign(found).assign(layout.of_words(texts, (columns, {}))).assign(layout.variables(**scores))
    return new.assign({name: own for name, own in measures.summarise(new).items() if name not in old})
