"""Make a read, at named sites or as a map. Each prompt takes one pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from patchstudy.analysis import deviations
from patchstudy.analysis.cells import labelled
from patchstudy.analysis.pairs import values
from patchstudy.analysis.pairs.reads import measures
from patchstudy.analysis.spec import reads
from patchstudy.analysis.spec.sites import NamedSite, Sweep
from patchstudy.analysis.spec.tests import Read
from patchstudy.traces.job import reads as of_a_pass
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.scores import Score
from patchstudy.traces.job.sites import EVERY_HEAD, Site

from ..measure import sites as model_sites
from ..measure.cells import Cells, Labels
from ..measure.fits.fitted import NO_FITS, Fits
from ..measure.scorer import Scorer
from . import fitting, prompts
from .checks import caveats
from .datasets import framed, grid, site_tokens, test_attrs, with_weights
from .design import Design
from .mapping import maps
from .measure import patches_of, with_fits
from .passes.baselines import Baselines
from .passes.editor import OTHER
from .passes.jobs import in_packed_jobs, stem_of
from .passes.queries import Patches
from .prompts import Item, Tokens

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class _Reading:
    """What one prompt gave."""

    item: Item
    condition: str
    by_site: dict[NamedSite, list[list[float]]]  # each (token, head); or (token, key), for a whole pattern
    likeliest: dict[NamedSite, int]  # by the lens, at each site's last token
    bias: float  # of a direct attribution

    @property
    def labels(self) -> Labels:
        return {"pair": self.item.pair.number, "condition": self.condition}


def _reads(
    test: Read, tokens: Tokens, condition: str, sites: Sequence[NamedSite], checkpoint: Checkpoint
) -> tuple[of_a_pass.Read, ...]:
    places = [replace(site.place, at=tokens.at(site.region)) for site in sites]
    if test.read == reads.ATTENTION:
        patterns = [replace(place, component="pattern") for place in places]
        if test.keeps_patterns:
            return tuple(map(of_a_pass.Pattern, patterns))
        return tuple(of_a_pass.Attention(place, tokens.at(test.keys)) for place in patterns)
    if len(tokens.candidates) == 1:
        return tuple(of_a_pass.Lens(place, tokens.answer("answer")[0], None) for place in places)
    own, rival = tokens.answer(condition)[0], tokens.answer(OTHER[condition])[0]
    if test.read == reads.LENS:
        return tuple(of_a_pass.Lens(place, own, rival) for place in places)
    return (of_a_pass.Direct(tuple(places), own, rival, Site(checkpoint.blocks - 1, ())),)


def _scored(
    test: Read, setting: Patches, scorer: Scorer, items: list[Item], sites: Sequence[NamedSite], baselines: Baselines
) -> Iterator[_Reading]:
    """Read these sites in each recipient that has them. The baselines are filled in from the same passes."""
    by_number = {item.pair.number: item for item in items}

    def present(item: Item) -> list[NamedSite]:
        return [site for site in sites if item.has_region(site.region)]

    def queries(item: Item) -> Iterator[tuple[Labels, Query]]:
        for labels, query in setting.together(item):
            if (condition := labels.get("condition")) in setting.design.recipients:
                further = _reads(test, item.tokens[condition], condition, present(item), scorer.checkpoint)
                query = replace(query, reads=query.reads + further)
            yield labels, query

    stem = stem_of(items, ["end", *(site.region for site in sites), *test.setting.given_regions])
    jobs = in_packed_jobs(items, stem)
    groups = (Cells(cell for item in job for cell in queries(item)) for job in jobs)
    for scores in scorer.stream(groups, len(jobs), "Reads, in groups", stem, packed=True):
        baselines.fill(scores)
        for labels, score in scores.having("condition"):
            if score.readings:
                item = by_number[labels["pair"]]
                yield _reading(test, item, labels["condition"], present(item), score)


def _reading(test: Read, item: Item, condition: str, sites: list[NamedSite], score: Score) -> _Reading:
    readings, bias = score.readings, np.nan
    if test.read == reads.DIRECT:
        [[[bias], *by_sender]] = readings
        readings = [[each] for each in by_sender]
    likeliest = {site: token for site, (token, _, _) in zip(sites, score.lens_tokens, strict=False)}
    return _Reading(item, condition, dict(zip(sites, readings, strict=True)), likeliest, bias)


def at_sites(design: Design, name: str, scorer: Scorer, split: str, fits: Fits) -> xr.Dataset:
    """Read one test's sites together in each pair of `split`."""
    test = design.reads[name]
    sites, names = test.named_sites, [str(site) for site in test.named_sites]
    items = prompts.build(design, fitting.scored(design, split), scorer.checkpoint, test.setting)
    setting = patches_of(design, name, test.setting, scorer, fits, kinds=[], controls=[])
    baselines = Baselines(setting, items, only_odds=False)
    read, bias = (grid(items, condition=design.conditions) for _ in range(2))
    likeliest = grid(items, condition=design.conditions, site=names)
    indices = range(prompts.longest(items) if test.keeps_patterns else 0)
    patterns = grid(items, condition=design.conditions, site=names, query=indices, key=indices)
    for each in _scored(test, setting, scorer, items, sites, baselines):
        rows = [row for by_token in each.by_site.values() for row in by_token]
        numbers = list(map(sum, rows)) if test.keeps_patterns else np.concatenate(rows)
        read.fill(Cells([(each.labels, np.sum(numbers) if test.read == reads.DIRECT else np.mean(numbers))]))
        bias.fill(Cells([(each.labels, each.bias)]))
        likeliest.fill(Cells((each.labels | {"site": str(site)}, token) for site, token in each.likeliest.items()))
        for site, by_token in each.by_site.items() if test.keeps_patterns else ():
            for weights in by_token:
                at = each.labels | {"site": str(site), "query": len(weights) - 1}
                patterns.set(np.array(weights), **{dim: [label] for dim, label in at.items()}, key=range(len(weights)))

    variables = _variables(test, read.array(""), bias.array(""), likeliest.array(""), scorer.checkpoint)
    if test.keeps_patterns:
        variables["pattern"] = patterns.array("attention weight, from the query's token to the key's").astype(
            np.float32
        )
        variables["token_text"] = _token_texts(items, design, scorer.checkpoint)
    variables |= site_tokens(items, "site", {str(site): site.region for site in sites}, scorer)
    return _result(test, setting, scorer, items, variables, baselines)


def read_map(design: Design, scorer: Scorer, asked: Sweep, fits: Fits = NO_FITS) -> xr.Dataset:
    """Read one component of each block, at each region or token of the development pairs."""
    test, checkpoint = design.reads[""], scorer.checkpoint
    regions = maps.regions_in(design, asked, checkpoint)
    items = prompts.build(design, design.side("development"), checkpoint)
    items = [item for item in items if any(map(item.has_region, regions))]
    places = model_sites.sweep(asked.component, checkpoint)
    # One read gives all of a block's heads.
    blocks = dict.fromkeys(replace(place, head=EVERY_HEAD) if asked.has_heads else place for place in places.values)
    sites = [NamedSite(region, place) for region in regions for place in blocks]
    setting = patches_of(design, "", test.setting, scorer, fits, kinds=[], controls=[])
    baselines = Baselines(setting, items, only_odds=False)
    read = grid(items, condition=design.conditions, region=regions, **places.axes)
    likeliest = grid(items, condition=design.conditions, region=regions, layer=places.axes["layer"])
    bias = grid(items, condition=design.conditions)
    for each in _scored(test, setting, scorer, items, sites, baselines):
        bias.fill(Cells([(each.labels, each.bias)]))
        for site, by_token in each.by_site.items():
            labels = each.labels | {"region": site.region, "layer": site.place.layer}
            read.set(np.mean(by_token, axis=0), **{dim: [label] for dim, label in labels.items()})
            likeliest.fill(Cells([(labels, each.likeliest.get(site, np.nan))]))

    variables = _variables(test, read.array(""), bias.array(""), likeliest.array(""), checkpoint)
    variables |= site_tokens(items, "region", {region: region for region in regions}, scorer)
    attrs = {"result": "read_map", "title": "Map", "split": "development", "patched": asked.component}
    return analysed(
        design, _result(test, setting, scorer, items, variables, baselines).assign_attrs(attrs | asked.further)
    )


def _variables(
    test: Read, read: xr.DataArray, bias: xr.DataArray, likeliest: xr.DataArray, checkpoint: Checkpoint
) -> dict[str, xr.DataArray]:
    variables = {str(test.read): labelled(read, test.read.meaning, test.read.units)}
    if test.read == reads.DIRECT:
        variables["direct_bias"] = labelled(bias, "what the biases of the final norm and the head add", "nats")
    if test.read == reads.LENS:
        spelled = cache(lambda token: "" if np.isnan(token) else _spelled(int(token), checkpoint))
        texts = np.array([spelled(token) for token in likeliest.values.ravel().tolist()], object)
        variables["lens_token"] = labelled(likeliest.copy(data=texts.reshape(likeliest.shape)), "the likeliest token")
    return variables


def _spelled(token: int, checkpoint: Checkpoint) -> str:
    return str(checkpoint.tokenizer.decode([token]).replace("\0", "")) or "?"


def _token_texts(items: list[Item], design: Design, checkpoint: Checkpoint) -> xr.DataArray:
    cells = grid(items, condition=design.conditions, key=range(prompts.longest(items))).array("")
    texts = np.full(cells.shape, "", object)
    for row, item in enumerate(items):
        for side, tokens in enumerate(item.tokens.values()):
            texts[row, side, : len(tokens.prompt.tokens)] = [
                _spelled(each, checkpoint) for each in tokens.prompt.tokens
            ]
    return labelled(cells.copy(data=texts), "each token of the prompt")


def _result(
    test: Read,
    setting: Patches,
    scorer: Scorer,
    items: list[Item],
    variables: dict[str, xr.DataArray],
    baselines: Baselines,
) -> xr.Dataset:
    design = setting.design
    of_prompts = {name: each for name, each in baselines.variables().items() if "condition" in each.dims}
    attrs = test_attrs(design, test) | deviations.as_attrs(caveats.of_given(setting, items))
    return framed(design, items, with_fits(xr.Dataset(variables | of_prompts, attrs=attrs), items, setting), scorer)


def analysed(design: Design, scores: xr.Dataset) -> xr.Dataset:
    """A read's scores, with its margins, and its means over families."""
    dataset = with_weights(design, scores.assign(margin=values.margin(scores)))
    return dataset.assign(measures.contrasts(dataset))
