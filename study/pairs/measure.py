"""The gate's baselines, the patches at the sites, and the map. Scores are reduced as they come, so memory is flat."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr

from patchstudy.analysis import hypotheses
from patchstudy.analysis.cells import labelled
from patchstudy.analysis.pairs import effects
from patchstudy.analysis.pairs.effects import CONDITIONS, DIRECTIONS, KINDS
from patchstudy.traces.job import Edit, Odds, Query, Score, Site

from ..measure import controls, sites
from ..measure.cells import Cells, Grid, Labels
from ..measure.gate import baselines
from ..measure.scorer import Scorer
from . import prompts
from .design import Design
from .marks import END
from .prompts import Item, Tokens
from .table import Pair

# In one job. More tokens make larger products, which are faster, but attention over the trunk grows as their square.
PROMPT_TOKENS, PATCHED_TOKENS = 256, 384
_SPLITS = {"Confirmation": "confirmation", "Exploration": "development", "Patch": "all"}


def development(design: Design, scorer: Scorer) -> xr.Dataset:
    items = prompts.build(design, design.side("development"), scorer.checkpoint)
    groups = [Cells.join(map(_baselines, job)) for job in _jobs(items, [END])]
    scores, rescored = baselines(groups, scorer, _stem(items, [END]))
    logp, ties = _grid(items, condition=CONDITIONS, candidate=CONDITIONS), _grid(items, condition=CONDITIONS)
    logp.fill(scores.spread("candidate", lambda score: score.totals))
    ties.fill(rescored)
    dataset = xr.Dataset(
        {
            "baseline_logp": logp.array("baseline log probability of the answer", "nats"),
            "rescored": ties.array("a near tie, re-scored literally").astype(bool),
            "revision": labelled(
                xr.DataArray(scorer.model.source.revision), "hub commit, or hash of the model's folder"
            ),
        }
    )
    dataset = _framed(design, items, dataset.expand_dims(model=[scorer.model.name]))
    dataset.attrs |= {"result": "pair_development", "title": "Development gate"}
    return _with_columns(dataset.assign(effects.gate(dataset)), items)


def at_sites(design: Design, scorer: Scorer, title: str) -> xr.Dataset:
    split, names = _SPLITS[title], [*map(str, design.sites)]
    items = prompts.build(
        design, design.pairs if split == "all" else design.side(split), scorer.checkpoint, design.sites
    )
    regions = [site.region for site in design.sites]
    jobs = _jobs(items, regions)
    groups = (Cells.join(_together(design, item) for item in job) for job in jobs)
    baseline = _grid(items, condition=CONDITIONS, candidate=CONDITIONS)
    patched = _grid(items, direction=DIRECTIONS, kind=KINDS, candidate=CONDITIONS)
    norm = _grid(items, direction=DIRECTIONS, kind=KINDS, site=names)
    for scores in scorer.stream(groups, len(jobs), "Pairs, in groups", _stem(items, regions)):
        baseline.fill(scores.having("condition").spread("candidate", lambda score: score.totals))
        patched.fill(scores.having("kind").spread("candidate", lambda score: score.totals))
        norm.fill(scores.having("kind").spread("site", lambda score: dict(zip(names, score.norms, strict=True))))
    dataset = xr.Dataset(
        {
            "baseline_logp": baseline.array("baseline log probability of the answer", "nats"),
            "patched_logp": patched.array("patched log probability of the answer", "nats"),
            "patch_norm": norm.array("L2 norm of the state's change"),
            **_sites(items, "site", dict(zip(names, regions, strict=True)), scorer),
        },
        attrs={"result": "pair_patching", "title": title, "split": split, "sites": " + ".join(names)},
    )
    return _with_effects(design, items, dataset.assign(effects.from_scores(dataset)))


def patch_map(
    design: Design, scorer: Scorer, regions: Sequence[str], kinds: Sequence[str], component: str
) -> xr.Dataset:
    items = prompts.build(design, design.side("development"), scorer.checkpoint)
    items = [item for item in items if any(region in item.tokens["base"].sites for region in regions)]
    places = sites.sweep(component, scorer.checkpoint)
    axes = {dim: [*dict.fromkeys(labels[dim] for labels, _ in places)] for dim in next(iter(places))[0]}
    change = _grid(items, direction=DIRECTIONS, kind=kinds, region=regions, **axes)
    margin = _grid(items, condition=CONDITIONS)
    for region in regions:
        for scores in _sweep(design, scorer, items, region, places, kinds):
            own = scores.having("condition").map(_log_odds)
            margin.fill(own)
            before = {(labels["pair"], labels["condition"]): value for labels, value in own}
            change.fill(
                Cells(
                    (labels, before[labels["pair"], _roles(labels["direction"])[1]] - _log_odds(score))
                    for labels, score in scores.having("kind")
                )
            )
    every = change.array(effects.LOG_ODDS, "nats")
    dataset = xr.Dataset(
        {
            "log_odds": every.sel(kind="cross", drop=True),
            "margin": margin.array(effects.MARGIN, "nats"),
            **({"control_log_odds": every.drop_sel(kind="cross")} if len(kinds) > 1 else {}),
            **_sites(items, "region", {region: region for region in regions}, scorer),
        },
        attrs={"result": "pair_map", "title": "Map", "split": "development", "patched": component},
    )
    return _with_effects(design, items, dataset)


def _sweep(
    design: Design, scorer: Scorer, items: list[Item], region: str, places: Cells[Site], kinds: Sequence[str]
) -> Iterator[Cells[Score]]:
    """A block's heads share a forward. With controls they do not, so that an identity patch rounds as its baseline."""
    items = [item for item in items if region in item.tokens["base"].sites]
    heads = scorer.checkpoint.heads if places.values[0].component == "head" and len(kinds) == 1 else 1
    room = PATCHED_TOKENS // max(_reach(item, [region]) for item in items)
    abreast = max((count for count in range(1, min(heads, room) + 1) if heads % count == 0), default=1)
    jobs = _jobs(items, [region], abreast)
    groups = (Cells.join(_one_by_one(design, item, region, places, kinds) for item in job) for job in jobs)
    return scorer.stream(groups, len(jobs), f"Pairs at {region}, in groups", _stem(items, [region]), abreast)


def _roles(direction: str) -> list[str]:
    """The donor's condition, and the recipient's."""
    return direction.split("_to_")


def _labels(pair: Pair) -> Labels:
    return {"pair": pair.number, "family": pair.family}


def _baselines(item: Item) -> Cells[Query]:
    return Cells(
        (_labels(item.pair) | {"condition": condition}, Query(own.prompt, own.candidates))
        for condition, own in item.tokens.items()
    )


def _edit(item: Item, direction: str, kind: str, region: str, place: Site, seed: int) -> Edit:
    donor, recipient = (item.tokens[condition].span(region) for condition in _roles(direction))
    return controls.edit(kind, place, recipient, donor, seed)


def _together(design: Design, item: Item) -> Cells[Query]:
    """All the sites at once. After the first, a site's name joins its seed, so that no two share a random direction."""
    cells = [*_baselines(item)]
    for direction, kind in itertools.product(DIRECTIONS, KINDS):
        edits = []
        for index, site in enumerate(design.sites):
            seed = controls.random_seed(design.study.seeds.random, item.pair.family, direction, *[site][:index])
            edits.append(_edit(item, direction, kind, site.region, site.place, seed))
        own = item.tokens[_roles(direction)[1]]
        labels = _labels(item.pair) | {"direction": direction, "kind": kind}
        cells.append((labels, Query(own.prompt, own.candidates, tuple(edits))))
    return Cells(cells)


def _one_by_one(design: Design, item: Item, region: str, places: Cells[Site], kinds: Sequence[str]) -> Cells[Query]:
    cells: list[tuple[Labels, Query]] = []
    for direction in DIRECTIONS:
        _, condition = _roles(direction)
        seed = controls.random_seed(design.study.seeds.random, item.pair.family, direction)
        prompt, reads = item.tokens[condition].prompt, _own_and_rival(item, condition)
        cells.append((_labels(item.pair) | {"condition": condition}, Query(prompt, reads)))
        for kind in kinds:
            patch = _labels(item.pair) | {"direction": direction, "kind": kind, "region": region}
            cells += [
                (patch | where, Query(prompt, reads, (_edit(item, direction, kind, region, place, seed),)))
                for where, place in places
            ]
    return Cells(cells)


def _own_and_rival(item: Item, condition: str) -> tuple[Any, ...]:
    own, rival = sorted(item.tokens[condition].candidates, key=lambda each: each.name != condition)
    return (Odds("odds", own.tokens[0], rival.tokens[0]),) if item.has_one_token_answers else (own, rival)


def _log_odds(score: Score) -> float:
    """Of the prompt's own answer."""
    if score.probes:
        return score.probes["odds"]
    own, rival = score.totals.values()
    return own - rival


def _reach(item: Item, regions: Sequence[str]) -> int:
    """How many tokens of its two prompts, and of their answers, a patch can change."""

    def count(own: Tokens) -> int:
        start = min(own.sites[region] for region in regions)
        return len(own.prompt.tokens) - start + sum(len(each.tokens) - 1 for each in own.candidates)

    return sum(map(count, item.tokens.values()))


def _jobs(items: list[Item], regions: Sequence[str], abreast: int = 1) -> list[list[Item]]:
    """Like with like, since a forward pads its rows to the longest, and needs the softmax if any row does."""
    jobs: list[list[Item]] = []
    stem, prompt_tokens, patched_tokens = _stem(items, regions), PROMPT_TOKENS, 0
    for item in sorted(items, key=lambda item: (item.has_one_token_answers, _reach(item, regions))):
        own = sum(len(each.prompt.tokens) - stem for each in item.tokens.values())
        reach = _reach(item, regions) * abreast
        if prompt_tokens + own > PROMPT_TOKENS or patched_tokens + reach > PATCHED_TOKENS:
            jobs.append([])
            prompt_tokens = patched_tokens = 0
        jobs[-1].append(item)
        prompt_tokens, patched_tokens = prompt_tokens + own, patched_tokens + reach
    return jobs


def _stem(items: list[Item], regions: Sequence[str]) -> int:
    """The tokens that all prompts share before their sites."""
    before = [own.prompt.tokens[: min(own.sites[r] for r in regions)] for item in items for own in item.tokens.values()]
    return len(os.path.commonprefix(before))  # noqa: RUF071


def _grid(items: list[Item], **axes: Iterable[Any]) -> Grid:
    return Grid(pair=[item.pair.number for item in items], **axes)


def _sites(items: list[Item], dim: str, regions: dict[str, str], scorer: Scorer) -> dict[str, xr.DataArray]:
    """Where each patch was made, along `dim`, whose labels are the keys of `regions`."""
    spelled = {token for item in items for own in item.tokens.values() for token in own.prompt.tokens}
    pieces = {token: scorer.checkpoint.tokenizer.decode([token]).replace("\0", "") for token in spelled}

    def table(value: Callable[[Tokens, int], Any], absent: Any, dtype: Any) -> xr.DataArray:
        rows = [
            [
                [value(own, own.sites[r]) if r in own.sites else absent for r in regions.values()]
                for own in item.tokens.values()
            ]
            for item in items
        ]
        coords = {"pair": [item.pair.number for item in items], "condition": CONDITIONS, dim: [*regions]}
        return xr.DataArray(np.array(rows, dtype), coords)

    return {
        "site_position": labelled(table(lambda _, at: at, -1, np.int32), "the site's position, or -1 if there is none"),
        "site_token": labelled(
            table(lambda own, at: pieces[own.prompt.tokens[at]], "", object), "the token at the site"
        ),
    }


def texts(pairs: Sequence[Pair]) -> xr.Dataset:
    """What every result says of its pairs."""
    prompt = np.array([[own.text for own in pair.prompts.values()] for pair in pairs], object)
    answer = np.array([[*pair.answers.values()] for pair in pairs], object)
    return xr.Dataset(
        {
            "prompt": (("pair", "condition"), prompt, {"long_name": "the prompt, without its marks", "units": "1"}),
            "answer": (("pair", "candidate"), answer, {"long_name": "the answer, as it was scored", "units": "1"}),
        },
        {
            "pair": [pair.number for pair in pairs],
            "condition": CONDITIONS,
            "candidate": CONDITIONS,
            "family": ("pair", [pair.family for pair in pairs]),
            "construction": ("pair", [pair.construction for pair in pairs]),
        },
    )


def _framed(design: Design, items: list[Item], dataset: xr.Dataset) -> xr.Dataset:
    study, given = design.study, texts([item.pair for item in items])
    return (
        dataset.assign_coords(given.coords)
        .assign(given.data_vars)
        .assign_attrs(
            gate_fraction=study.gate.fraction,
            bootstrap_seed=study.seeds.bootstrap,
            bootstrap_replicates=study.seeds.replicates,
            materials="shipped" if design.shipped else "the user's",
        )
    )


def _with_effects(design: Design, items: list[Item], dataset: xr.Dataset) -> xr.Dataset:
    dataset = _framed(design, items, dataset).assign(contrast_weight=design.weights())
    return _with_columns(dataset.assign(effects.contrasts(dataset)), items)


def _with_columns(dataset: xr.Dataset, items: list[Item]) -> xr.Dataset:
    """The table's other columns. One whose name a result or its export uses is renamed."""
    taken = {*dataset.variables, "model", "protocol", "evidence", "deviations", "run", *hypotheses.NAMES}
    for name in items[0].pair.others:
        values = np.array([item.pair.others[name] for item in items], object)
        while name in taken:
            name = f"column_{name}"
        taken.add(name)
        dataset.coords[name] = "pair", values
    return dataset
