"""Linear readers of relation, entity and binding, within and across layers, on held-out wordings."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from .summary import COMPONENTS, PROMPT, TRANSFORMS, classes

Reader = Callable[[np.ndarray], np.ndarray]  # unit-length states -> a class for each component and state


@dataclass(frozen=True)
class Settings:
    folds: int = 3
    components: int = 128
    ridge: float = 1.0
    min_examples: int = 4
    seed: int = 0


def fit(dataset: xr.Dataset, depths: Sequence[int], settings: Settings) -> xr.Dataset:
    """Whether each held-out prompt is read rightly, from `state` and `kept`. NaN where it is not read.

    `reader_correct` covers every layer. In `transfer_correct`, the reader of a `target` depth scores the
    transformed states of a `source` depth. Everything is fitted on training wordings alone.
    """
    import scipy.linalg  # noqa: F401, so that its BLAS is loaded and can be limited
    from threadpoolctl import threadpool_limits

    # The matrices are small, and numpy's and scipy's idle threads fight for the cores: one was three times faster.
    with threadpool_limits(1, "blas"):
        return _fit(dataset, depths, settings)


def _fit(dataset: xr.Dataset, depths: Sequence[int], settings: Settings) -> xr.Dataset:
    rng, kept = np.random.default_rng(settings.seed), dataset["kept"].transpose(*PROMPT)
    layers = dataset["layer"].values.tolist()
    states = dataset["state"].transpose("layer", *PROMPT, "unit").values.reshape(len(layers), kept.size, -1)
    fold = np.broadcast_to(rng.permutation(kept.sizes["wording"]) % settings.folds, kept.shape).ravel()
    labels = _usable(classes(kept), fold, settings)
    same = np.full((len(layers), *labels.shape), np.nan, np.float32)
    across = np.full((len(TRANSFORMS), len(depths), len(depths), *labels.shape), np.nan, np.float32)
    for held_out in range(settings.folds):
        train, test = ((labels >= 0).any(axis=0) & side for side in (fold != held_out, fold == held_out))
        if not test.any():
            continue
        readers = [_reader(layer[train], labels[:, train], settings) for layer in states]
        for index, reader in enumerate(readers):
            same[index][:, test] = reader(_unit(states[index, test])) == labels[:, test]
        noise = _Cloud(rng.normal(size=states[0, train].shape))
        noise_reader, shuffle = (_reader(noise.states, labels[:, train], settings), rng.permutation(train.sum()))
        at = [layers.index(depth) for depth in depths]
        clouds = [_Cloud(states[index, train].astype(float)) for index in at]
        for (s, source), (t, target) in itertools.product(enumerate(clouds), repeat=2):
            held, reader = states[at[s], test].astype(float), readers[at[t]]
            answers = {
                "identity": reader(_unit(held)),
                "norm_only": reader(_unit(held * target.size / source.size)),
                "procrustes": reader(source.rotate(_unit(held), target)),
                "mean_shift": reader(_unit(held - source.mean + target.mean)),
                "noise_target": noise_reader(source.rotate(_unit(held), noise)),
                "shuffled_pair": reader(source.rotate(_unit(held), target, shuffle)),
            }
            for index, name in enumerate(TRANSFORMS):
                across[index, s, t][:, test] = answers[name] == labels[:, test]

    def array(values: np.ndarray, long_name: str, **coords: Any) -> xr.DataArray:
        every: dict[str, Any] = {**coords, "component": COMPONENTS, **{dim: kept[dim].values for dim in PROMPT}}
        shaped = np.where(labels >= 0, values, np.nan).reshape([len(own) for own in every.values()])
        return xr.DataArray(shaped, every, list(every), attrs={"long_name": long_name, "units": "1"})

    pairs = {"transform": TRANSFORMS, "source": list(depths), "target": list(depths)}
    return xr.Dataset(
        {
            "reader_correct": array(same, "the held-out prompt is read rightly", layer=layers),
            "transfer_correct": array(across, "the same, by another layer's reader", **pairs),
        }
    )


def _usable(labels: np.ndarray, fold: np.ndarray, settings: Settings) -> np.ndarray:
    """Set to −1 each class with too few training examples, and a whole reader where most classes go."""
    labels = labels.copy()
    for own in labels:
        names = np.unique(own[own >= 0])
        fewest = [min(((own == name) & (fold != f)).sum() for f in range(settings.folds)) for name in names]
        enough = names[np.array(fewest) >= settings.min_examples]
        own[~np.isin(own, enough if len(enough) >= max(2, len(names) / 2) else [])] = -1
    return labels


def _unit(states: np.ndarray) -> np.ndarray:
    return states / np.linalg.norm(states, axis=-1, keepdims=True)


def _reader(states: np.ndarray, labels: np.ndarray, settings: Settings) -> Reader:
    from sklearn.decomposition import PCA
    from sklearn.linear_model import RidgeClassifier

    pca = PCA(min(settings.components, *states.shape), svd_solver="full")
    reduced = pca.fit_transform(_unit(states.astype(float)))
    ridges = [
        RidgeClassifier(settings.ridge).fit(reduced[own >= 0], own[own >= 0]) if (own >= 0).any() else None
        for own in labels
    ]

    def read(unit_states: np.ndarray) -> np.ndarray:
        scores = pca.transform(unit_states.astype(float))
        return np.array([ridge.predict(scores) if ridge else np.full(len(scores), -1) for ridge in ridges])

    return read


class _Cloud:
    """One layer's training states."""

    def __init__(self, states: np.ndarray) -> None:
        self.states, self.mean, self.size = states, states.mean(axis=0), np.linalg.norm(states, axis=1).mean()
        self.basis, self.within = np.linalg.qr(states.T)

    def rotate(self, held: np.ndarray, target: _Cloud, pairing: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """Uncentred Procrustes, solved within the two spans.

        What lies outside them would go where the target's reader cannot see it, so this gives the answers
        of the full solution without a width × width SVD.
        """
        from scipy.linalg import orthogonal_procrustes

        rotation, _ = orthogonal_procrustes(self.within.T, target.within.T[pairing])
        return held @ self.basis @ rotation @ target.basis.T
