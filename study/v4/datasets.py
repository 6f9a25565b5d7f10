"""V4's jobs, and their scores as labelled Datasets. Each job is one family."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from patchstudy.analysis.v4.protocol import CANDIDATES, CONDITIONS, DIRECTIONS, RECIPIENT, REVERSALS
from patchstudy.traces.job import Job, Patch, Query, Score

from ..arrays import padded, variable
from ..tokens import Encoder
from .design import Design
from .items import Item

ITEM = ("family", "construction", "question", "reversal")
Families = Sequence[Sequence[Item]]


def random_seed(prefix: str, event: str, reversal: int, direction: str, draw: int = 0) -> int:
    """Shared across questions and constructions. The first draw is the protocol's."""
    text = f"{prefix}:{event}:{reversal}:{direction}" + (f":{draw}" if draw else "")
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")


def baseline_job(items: Sequence[Item]) -> Job:
    return Job(tuple(Query(item.pair.prompts["clean"], item.candidates) for item in items), items[0].stem)


def development(design: Design, families: Families, scores: list[list[Score]]) -> xr.Dataset:
    dataset = _frame(design, families)
    dataset["prompt"] = _per_item(
        dataset, families, lambda item: item.texts["clean"], "test item, after the demonstrations"
    )
    return dataset.assign(_logp(dataset, "baseline", itertools.chain(*scores), ITEM))


@dataclass(frozen=True)
class Patching:
    """Patches at one region, in both directions, for each of some layers and kinds."""

    design: Design
    region: str
    layers: Sequence[int]
    kinds: Sequence[str]
    ancillary: bool

    @property
    def variants(self) -> list[tuple[str, int]]:
        draws = self.design.study.controls.random_directions
        return [(kind, draw) for kind in self.kinds for draw in range(draws if kind == "random" else 1)]

    def job(self, items: Sequence[Item]) -> Job:
        baselines = [self._query(item, condition) for item in items for condition in CONDITIONS]
        patched = [
            self._query(item, RECIPIENT[direction], self._patch(item, layer, direction, *variant))
            for item, layer, direction, variant in itertools.product(items, self.layers, DIRECTIONS, self.variants)
        ]
        return Job((*baselines, *patched), items[0].stem)

    def _query(self, item: Item, condition: str, patch: Patch | None = None) -> Query:
        site = item.pair.site(condition, self.region)
        probes = tuple((site.at[0], token) for token in item.ancillary if self.ancillary)
        return Query(site.prompt, item.candidates, probes, patch)

    def _patch(self, item: Item, layer: int, direction: str, kind: str, draw: int) -> Patch:
        donor, recipient = direction.split("_to_")
        own, cross = item.pair.site(recipient, self.region), item.pair.site(donor, self.region)
        match kind:
            case "identity":
                return Patch(layer, own.at, own)
            case "lexical":
                return Patch(layer, own.at, cross, toward=item.lexical.site(recipient, self.region))
            case "random":
                seed = random_seed(self.design.study.seeds.random, item.event, item.reversal, direction, draw)
                return Patch(layer, own.at, cross, toward=seed)
        return Patch(layer, own.at, cross)

    def scores(self, families: Families, scores: list[list[Score]], encoder: Encoder) -> xr.Dataset:
        """The variables that depend on the region."""
        split = len(families[0]) * len(CONDITIONS)
        baselines = [score for family in scores for score in family[:split]]
        patched = [score for family in scores for score in family[split:]]
        grid = _frame(self.design, families).assign_coords(
            condition=CONDITIONS,
            layer=list(self.layers),
            direction=DIRECTIONS,
            kind=[kind for kind, _ in self.variants],
        )
        before, after = (*ITEM, "condition"), (*ITEM, "layer", "direction", "kind")
        found = {**_logp(grid, "baseline", baselines, before), **_logp(grid, "patched", patched, after)}
        found["patch_norm"] = variable(grid, after, [score.norm for score in patched], "L2 norm of the state's change")
        if self.ancillary and (ancillary := self.design.study.ancillary):
            name = "log p({!r}) − log p({!r}) at the site".format(*ancillary.tokens)
            for stage, dims, own in (("baseline", before, baselines), ("patched", after, patched)):
                found[f"{stage}_ancillary"] = variable(
                    grid, dims, [s.probes[0] - s.probes[1] for s in own], name, "nats"
                )
        found["site_position"] = _per_item(
            grid, families, lambda item: item.pair.sites[self.region], "the site's position id"
        )
        found["site_token"] = _per_item(
            grid,
            families,
            lambda item: encoder.pieces(item.pair.prompts["clean"].tokens[item.pair.sites[self.region] :][:1])[0],
            "the token at the site",
        )
        return self._average_draws(xr.Dataset(found))

    def _average_draws(self, dataset: xr.Dataset) -> xr.Dataset:
        if len(self.variants) == len(self.kinds):
            return dataset
        draws = dataset["patched_logp"].sel(kind="random").drop_vars("kind").rename(kind="draw")
        by_kind = dataset[[name for name in dataset.data_vars if "kind" in dataset[name].dims]]
        means = by_kind.groupby("kind").mean(skipna=False, keep_attrs=True).sel(kind=list(self.kinds))
        return dataset.drop_dims("kind").assign(means).assign(random_logp=draws)

    def shared(self, families: Families) -> xr.Dataset:
        """The variables that do not."""
        study = self.design.study
        dataset = _frame(self.design, families).assign_coords(condition=CONDITIONS, direction=DIRECTIONS)
        items = list(itertools.chain(*families))
        texts = [item.texts[condition] for item in items for condition in CONDITIONS]
        dataset["prompt"] = variable(dataset, (*ITEM, "condition"), texts, "test item, after the demonstrations")
        clean = [item.pair.prompts["clean"].tokens for item in items]
        tokens = np.stack([padded(clean, -1)] * 2, axis=1).astype(np.int32)
        for row, item in zip(tokens, items, strict=True):
            row[1, item.pair.gap] = -1
        dataset["prompt_token"] = variable(
            dataset, (*ITEM, "condition", "position"), tokens, "token id at each position id, or -1"
        )
        cells = itertools.product(dataset["family"].values, REVERSALS, DIRECTIONS)
        seeds = [f"{random_seed(study.seeds.random, *cell):016x}" for cell in cells]
        dataset["random_seed"] = variable(
            dataset, ("family", "reversal", "direction"), seeds, "first random seed, in hex"
        )
        dataset["contrast_weight"] = study.weights().assign_attrs(long_name="weight of E in each contrast", units="1")
        signs = np.array(
            [[part[question] for question in study.questions] for part in study.components.values()], float
        )
        dataset = dataset.assign_coords(component=list(study.components))
        weights = signs / np.abs(signs).sum(axis=1, keepdims=True)
        dataset["component_weight"] = variable(
            dataset, ("component", "question"), weights, "weight of E in each component"
        )
        if self.ancillary and study.ancillary:
            marks = [int(name in study.ancillary.counterfactual) for name in study.constructions]
            dataset["ancillary_counterfactual"] = variable(
                dataset, ("construction",), marks, "the sentence goes on otherwise"
            )
        return dataset.assign_attrs(bootstrap_seed=study.seeds.bootstrap, bootstrap_replicates=study.seeds.replicates)


def _frame(design: Design, families: Families) -> xr.Dataset:
    sign = design.study.answer_sign()
    sign.attrs = {"long_name": "+1 where the first participant is the right answer, else -1", "units": "1"}
    sign.attrs |= {"gate_fraction": design.study.gate.fraction, "strata": sign.size}
    labels = {"family": [items[0].event for items in families], "reversal": REVERSALS, "candidate": CANDIDATES}
    dataset = xr.Dataset(coords={**labels, "answer_sign": sign}, attrs={"demonstrations": design.demonstrations})
    tokens = padded([tokens for items in families for item in items for tokens in item.candidates], -1)
    dataset = dataset.assign_coords(token=range(tokens.shape[1]))
    return dataset.assign(candidate_token=variable(dataset, (*ITEM, "candidate", "token"), tokens, "token id, or -1"))


def _per_item(grid: xr.Dataset, families: Families, value: Callable[[Item], Any], long_name: str) -> xr.DataArray:
    return variable(grid, ITEM, [value(item) for items in families for item in items], long_name)


def _logp(grid: xr.Dataset, stage: str, scores: Iterable[Score], dims: tuple[str, ...]) -> dict[str, xr.DataArray]:
    tokens = [candidate for score in scores for candidate in score.candidates]
    dims = (*dims, "candidate")
    return {
        f"{stage}_logp": variable(
            grid, dims, list(map(sum, tokens)), f"{stage} log probability of the candidate", "nats"
        ),
        f"{stage}_token_logp": variable(
            grid, (*dims, "token"), padded(tokens, np.nan), "the same, token by token", "nats"
        ),
    }
