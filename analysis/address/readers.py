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
    """Hold out each fold of wordings in turn, fit readers on the rest, and read the held-out prompts."""
    rng = np.random.default_rng(settings.seed)
    kept = dataset["kept"].transpose(*PROMPT)
    layers = dataset["layer"].values.tolist()
    at_depth = [layers.index(depth) for depth in depths]
    # `states` is layer × prompt × unit, `fold` is by prompt, and `labels` is component × prompt.
    states = dataset["state"].transpose("layer", *PROMPT, "unit").values.reshape(len(layers), kept.size, -1)
    fold = np.broadcast_to(rng.permutation(kept.sizes["wording"]) % settings.folds, kept.shape).ravel()
    labels = _usable(classes(kept), fold, settings)
    is_read = (labels >= 0).any(axis=0)
    same = np.full((len(layers), *labels.shape), np.nan, np.float32)
    across = np.full((len(TRANSFORMS), len(depths), len(depths), *labels.shape), np.nan, np.float32)
    for held_out in range(settings.folds):
        train = is_read & (fold != held_out)
        test = is_read & (fold == held_out)
        if not test.any():
            continue
        readers = [_reader(layer[train], labels[:, train], settings) for layer in states]
        for index, reader in enumerate(readers):
            same[index][:, test] = reader(_unit(states[index, test])) == labels[:, test]
        noise = _Cloud(rng.normal(size=states[0, train].shape))
        noise_reader = _reader(noise.states, labels[:, train], settings)
        shuffle = rng.permutation(train.sum())
        clouds = [_Cloud(states[index, train].astype(float)) for index in at_depth]
        for (source_index, source), (target_index, target) in itertools.product(enumerate(clouds), repeat=2):
            held = states[at_depth[source_index], test].astype(float)
            reader = readers[at_depth[target_index]]
            answers = {
                "identity": reader(_unit(held)),
                "norm_only": reader(_unit(held * target.size / source.size)),
                "procrustes": reader(source.rotate(_unit(held), target)),
                "mean_shift": reader(_unit(held - source.mean + target.mean)),
                "noise_target": noise_reader(source.rotate(_unit(held), noise)),
                "shuffled_pair": reader(source.rotate(_unit(held), target, shuffle)),
            }
            for index, name in enumerate(TRANSFORMS):
                across[index, source_index, target_index][:, test] = answers[name] == labels[:, test]

    def array(values: np.ndarray, long_name: str, **coords: Any) -> xr.DataArray:
        """Label values that lie along `coords`, component and prompt, with NaN for a prompt that is not read."""
        every: dict[str, Any] = {**coords, "component": COMPONENTS, **{dim: kept[dim].values for dim in PROMPT}}
        shape = [len(coordinate) for coordinate in every.values()]
        shaped = np.where(labels >= 0, values, np.nan).reshape(shape)
        return xr.DataArray(shaped, every, list(every), attrs={"long_name": long_name, "units": "1"})

    pairs = {"transform": TRANSFORMS, "source": list(depths), "target": list(depths)}
    return xr.Dataset(
        {
            "reader_correct": array(same, "the held-out prompt is read rightly", layer=layers),
            "transfer_correct": array(across, "the same, by another layer's reader", **pairs),
        }
    )


def _usable(labels: np.ndarray, fold: np.ndarray, settings: Settings) -> np.ndarray:
    """Set to −1 each class with too few training examples, and a whole component where most classes go."""
    labels = labels.copy()
    training_sets = [fold != held_out for held_out in range(settings.folds)]
    for component in labels:
        names = np.unique(component[component >= 0])
        enough = []
        for name in names:
            fewest = min((component[train] == name).sum() for train in training_sets)
            if fewest >= settings.min_examples:
                enough.append(name)
        if len(enough) < max(2, len(names) / 2):
            enough = []
        component[~np.isin(component, enough)] = -1
    return labels


def _unit(states: np.ndarray) -> np.ndarray:
    return states / np.linalg.norm(states, axis=-1, keepdims=True)


def _reader(states: np.ndarray, labels: np.ndarray, settings: Settings) -> Reader:
    """Fit PCA to unit-length states, and then a ridge classifier for each component that has labels."""
    from sklearn.decomposition import PCA
    from sklearn.linear_model import RidgeClassifier

    pca = PCA(min(settings.components, *states.shape), svd_solver="full")
    reduced = pca.fit_transform(_unit(states.astype(float)))
    ridges = [
        RidgeClassifier(settings.ridge).fit(reduced[component >= 0], component[component >= 0])
        if (component >= 0).any()
        else None
        for component in labels
    ]

    def read(unit_states: np.ndarray) -> np.ndarray:
        scores = pca.transform(unit_states.astype(float))
        return np.array([ridge.predict(scores) if ridge else np.full(len(scores), -1) for ridge in ridges])

    return read


class _Cloud:
    """One layer's training states."""

    def __init__(self, states: np.ndarray) -> None:
        self.states = states
        self.mean = states.mean(axis=0)
        self.size = np.linalg.norm(states, axis=1).mean()
        self.basis, self.within = np.linalg.qr(states.T)  # a basis of their span, and the states in that basis

    def rotate(self, held: np.ndarray, target: _Cloud, pairing: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """Rotate held-out states by the rotation that best takes this cloud to the target's states, in `pairing` order.

        This is uncentred Procrustes, solved within the two spans. What lies outside them would go where the target's
        reader cannot see it, so it gives the answers of the full solution without a width × width SVD.
        """
        from scipy.linalg import orthogonal_procrustes

        rotation, _ = orthogonal_procrustes(self.within.T, target.within.T[pairing])
        return held @ self.basis @ rotation @ target.basis.T
