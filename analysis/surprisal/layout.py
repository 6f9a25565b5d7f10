"""How surprisal.nc holds its words and pairs: in lists, which grow with the input, and in format 1's grids."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

AMBIGUITY = ["ambiguous", "unambiguous"]
OFFSETS = [0, 1, 2]
WORD_VALUES = ("surprisal", "corrected_surprisal", "entropy", "next_entropy", "tokens")
_PAIR = ("pair", "ambiguity")
_CORRECTED = "the same, corrected for where words end"
_VARIABLES = {
    "row_text": ("row", "the word's text, from 0", "1"),
    "row_position": ("row", "the word's place in its text, from 0", "1"),
    "row_word": ("row", "the word, with its punctuation", "1"),
    "row_columns": (("row", "row_column"), "the input's own columns", "1"),
    "text_columns": (("text", "text_column"), "the input's own columns", "1"),
    "surprisal": ("row", "surprisal, summed over the word's tokens", "nats"),
    "corrected_surprisal": ("row", _CORRECTED, "nats"),
    "entropy": ("row", "entropy of the next token, before the word", "nats"),
    "next_entropy": ("row", "entropy of the next token, after the word", "nats"),
    "tokens": ("row", "the word's number of tokens", "1"),
    "window": ((), "the most tokens in one forward, with any BOS", "1"),
    "stride": ((), "tokens from one window's start to the next one's", "1"),
    "windowed_texts": ((), "texts that are longer than the window", "1"),
    "cut_texts": ((), "texts whose parts were tokenized apart, since a token would have spanned two", "1"),
    "revision": ((), "hub commit, or hash of the model's folder", "1"),
    "pair_construction": ("pair", "the pair's construction", "1"),
    "pair_item": ("pair", "the pair's item", "1"),
    "pair_text": (_PAIR, "the text's number", "1"),
    "pair_position": (_PAIR, "the disambiguating word, from 0", "1"),
    "pair_word": (_PAIR, "what is compared: the word, with its punctuation if that is the same in both", "1"),
    "pair_surprisal": (_PAIR, "surprisal of the disambiguating word", "nats"),
    "pair_corrected_surprisal": (_PAIR, _CORRECTED, "nats"),
    "judged_paradigm": ("judged", "the minimal pair's paradigm", "1"),
    "judged_text": (("judged", "version"), "the numbers of the good text and the bad one", "1"),
    "judged_surprisal": (("judged", "version"), "with no BOS: after the first token, or NaN if those differ", "nats"),
    "formula": ("prediction", "the suite's prediction, over surprisal in bits", "1"),
}
_BY_MODEL = ["window", "stride", "windowed_texts", "cut_texts", "revision", "prediction_holds", "judged_rightly"]
_PAIR_GRIDS = ("present", "sentence", "word", "word_surprisal", "critical_position", "critical_surprisal", "cost")


def variables(**given: Any) -> xr.Dataset:
    found = {}
    for name, values in given.items():
        dims, long_name, units = _VARIABLES[name]
        is_text = isinstance(np.ravel(np.array(values[:1] if dims else values, object))[0], str)
        found[name] = dims, np.array(values, object if is_text else None), {"long_name": long_name, "units": units}
    return xr.Dataset(found)


def of_words(texts: Sequence[Sequence[str]], columns: Sequence[Mapping[str, Sequence[str]]]) -> xr.Dataset:
    """`columns` are the input's own: by text, and by word."""
    found = variables(
        row_text=np.repeat(np.arange(len(texts)), [*map(len, texts)]),
        row_position=np.concatenate([np.arange(len(words)) for words in texts]),
        row_word=[word for words in texts for word in words],
    )
    for dim, own in zip(("text", "row"), columns, strict=True):
        if own:
            values = variables(**{f"{dim}_columns": np.array([*own.values()], object).T})
            found = found.assign(values.assign_coords({f"{dim}_column": [*own]}))
    return found


def of_pairs(labels: Sequence[tuple[str, Any]], **values: Any) -> xr.Dataset:
    constructions, items = zip(*labels, strict=True)
    coords = {"construction": [*dict.fromkeys(constructions)], "item": [*dict.fromkeys(items)], "ambiguity": AMBIGUITY}
    return variables(pair_construction=constructions, pair_item=items, **values).assign_coords(coords)


def along_model(dataset: xr.Dataset, model: str) -> xr.Dataset:
    # With no BOS, each tokenizer has its own pairs that cannot be compared.
    by_model = [*_BY_MODEL, "paradigm_items"] if "judged_surprisal" in dataset else _BY_MODEL
    scores = {name: own for name, own in dataset.data_vars.items() if own.dtype.kind == "f" or name in by_model}
    return dataset.assign({name: own.expand_dims(model=[model]) for name, own in scores.items()})


def each_model(dataset: xr.Dataset) -> Iterator[tuple[str, xr.Dataset]]:
    if "model" not in dataset.dims:
        yield str(dataset.attrs.get("model", "")), dataset
    for name in dataset["model"].values.tolist() if "model" in dataset.dims else ():
        yield name, dataset.sel(model=name, drop=True)


def critical_rows(dataset: xr.Dataset) -> xr.DataArray:
    """Each pair's disambiguating words, along `row`."""
    return dataset["pair_position"] + np.searchsorted(dataset["row_text"], dataset["pair_text"])


def padded(dataset: xr.Dataset, name: str, texts: xr.DataArray, dim: str) -> xr.DataArray:
    """A variable along `row` for each of these texts, word by word along `dim`."""
    counts = np.bincount(dataset["row_text"])
    first, length = (texts.copy(data=own[texts.values]) for own in (np.cumsum(counts) - counts, counts))
    places = xr.DataArray(np.arange(length.values.max()), dims=dim)
    values = dataset[name].isel(row=(first + places).clip(max=dataset.sizes["row"] - 1))
    return values.where(places < length, np.nan if values.dtype.kind == "f" else "").transpose(..., dim)


def by_pair(dataset: xr.Dataset) -> dict[str, tuple[xr.DataArray, Any]]:
    """What each of format 1's grids holds for each pair, and what it holds where there is none."""
    words = padded(dataset, "row_word", dataset["pair_text"], "position")
    sentences = [[" ".join(filter(None, each)) for each in own] for own in words.values]
    found = [
        (
            xr.ones_like(dataset["pair_construction"], bool).assign_attrs(long_name="the items file has this pair"),
            False,
        ),
        (dataset["pair_word"].copy(data=np.array(sentences, object)).assign_attrs(long_name="the sentence"), ""),
        (words, ""),
        (padded(dataset, "surprisal", dataset["pair_text"], "position"), np.nan),
        (dataset["pair_position"], -1),
        (dataset["pair_surprisal"], np.nan),
        (dataset["pair_cost"], np.nan),
    ]
    return dict(zip(_PAIR_GRIDS, found, strict=True))


def stores_grids(dataset: xr.Dataset) -> bool:
    """Grids that would be mostly empty, as when each construction has items of its own, stay out of the file."""
    cells = dataset.sizes["construction"] * dataset.sizes["item"]
    return cells <= max(1_000, 8 * dataset.sizes["pair"])


def with_grid(dataset: xr.Dataset) -> xr.Dataset:
    """With those of format 1's variables that the file is to hold."""
    if "suite_text" in dataset:
        names = {"suite_word": "row_word", "suite_word_surprisal": "surprisal"}
        dataset = dataset.assign(
            {new: padded(dataset, old, dataset["suite_text"], "suite_position") for new, old in names.items()}
        )
    return dataset.assign(grids(dataset).compute()) if "pair" in dataset.dims and stores_grids(dataset) else dataset


def without_grid(dataset: xr.Dataset) -> xr.Dataset:
    return dataset.drop_vars(_PAIR_GRIDS, errors="ignore")


def grids(dataset: xr.Dataset) -> xr.Dataset:
    """Over construction and item. No cell is made until it is read."""
    dims = ("construction", "item")
    places = [dataset.indexes[dim].get_indexer(dataset[f"pair_{dim}"].values) for dim in dims]
    found = xr.Dataset(coords={dim: dataset[dim] for dim in dims})
    for name, (values, fill) in by_pair(dataset).items():
        values = values.transpose("pair", ...)
        grid = _Grid(places, values.values, fill, (*(dataset.sizes[dim] for dim in dims), *values.shape[1:]))
        variable = xr.Variable((*dims, *values.dims[1:]), indexing.LazilyIndexedArray(grid), values.attrs)
        found[name] = variable.transpose("model", ...) if "model" in values.dims else variable
    return found.assign_coords(position=range(found.sizes["position"]))


class _Grid(xr.backends.BackendArray):
    def __init__(self, places: list[np.ndarray], values: np.ndarray, fill: Any, shape: tuple[int, ...]) -> None:
        self.places, self.values, self.fill, self.shape, self.dtype = places, values, fill, shape, values.dtype

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        wanted = [np.atleast_1d(np.arange(size)[own]) for size, own in zip(self.shape[:2], key, strict=False)]
        inside = np.isin(self.places[0], wanted[0]) & np.isin(self.places[1], wanted[1])
        block = np.full((*map(len, wanted), *self.shape[2:]), self.fill, self.dtype)
        rows, columns = (np.searchsorted(own, at[inside]) for own, at in zip(wanted, self.places, strict=True))
        block[rows, columns] = self.values[inside]
        return np.asarray(
            block[(*(slice(None) if isinstance(own, slice) else 0 for own in key[:2]), *key[2:])], self.dtype
        )
