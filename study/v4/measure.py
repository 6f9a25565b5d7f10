"""V4's measurements: the gate's baselines, the patches at the site, and the map. Each job is one family."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from patchstudy.analysis import contrasts, foregone, gate
from patchstudy.analysis.cells import labelled
from patchstudy.analysis.patches import CONDITIONS, DIRECTIONS
from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.analysis.subspaces import FOLD, PROJECTION
from patchstudy.analysis.v4.protocol import KINDS, REVERSALS, are_v4s
from patchstudy.traces.job.edits import Edit, Swap
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.reads import Probe
from patchstudy.traces.job.scores import Score
from patchstudy.traces.job.sites import Site

from ..measure import controls, forecast, sites
from ..measure.cells import Cells, Labels
from ..measure.fits.fitted import NO_FITS, Fits, Fitted
from ..measure.fits.states import Oriented
from ..measure.gate import baselines
from ..measure.scorer import Scorer
from . import prompts
from .design import Design
from .prompts import Item

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_PROMPT = "test item, after the demonstrations"


def development(design: Design, scorer: Scorer) -> xr.Dataset:
    """The clean condition of the development families, and the gate's outcome."""
    families = prompts.build(design, design.development, scorer.checkpoint)
    queries = [family.map(lambda item: Query(item.pair.prompts["clean"], item.candidates)) for family in families]
    items = Cells.join(families)
    scores, rescored = baselines(queries, scorer, _stem(items))
    dataset = _frame(design, items).assign(_logp("baseline", scores))
    dataset = dataset.assign(
        prompt=items.map(lambda item: item.texts["clean"]).array(_PROMPT),
        rescored=rescored.array("a near tie, re-scored literally"),
        revision=labelled(xr.DataArray(scorer.model.source.revision), "hub commit, or hash of the model's folder"),
    )
    dataset = dataset.expand_dims(model=[scorer.model.name])
    return dataset.assign(gate(dataset["baseline_logp"])).assign_attrs(result="development", title="Development gate")


def confirmation(design: Design, scorer: Scorer) -> xr.Dataset:
    return _at_the_site(design, scorer, "confirmation").assign_attrs(title="Confirmation")


def exploration(design: Design, scorer: Scorer, fits: Fits = NO_FITS) -> xr.Dataset:
    within = Fitted(fits["subspace"]) if fits else None
    return _at_the_site(design, scorer, "development", within).assign_attrs(title="Exploration")


def site_in(design: Design, checkpoint: Checkpoint) -> NamedSite:
    """The study's site in this model, whose number of blocks may decide it."""
    return NamedSite(design.study.site.region, Site(design.study.site.block(checkpoint.blocks), ()))


def pairs_to_fit(items: Cells[Item]) -> list[Oriented]:
    """Give each item as a (gap, clean) pair, so that a direction fitted on them points from gap to clean."""
    conditions, found = ("gap", "clean"), []
    for labels, item in items:
        spans = {region: tuple(item.pair.site(each, region) for each in conditions) for region in item.pair.sites}
        found.append(Oriented(labels, labels["construction"], conditions, spans))
    return found


def _at_the_site(design: Design, scorer: Scorer, split: str, fitted: Fitted | None = None) -> xr.Dataset:
    """Patch one side of the split at the study's site, with every kind of patch."""
    site = site_in(design, scorer.checkpoint)
    region, layer = site.region, site.place.layer
    families = prompts.build(design, design.side(split), scorer.checkpoint)
    places, items = Cells([({"layer": layer}, site.place)]), Cells.join(families)
    groups = [queries(design, family, region, places, KINDS, ancillary=True, fitted=fitted) for family in families]
    scores = scorer.score(groups, "Families", _stem(items))
    dataset = _patch_dataset(design, items, scores, [region], scorer, fitted).squeeze(["region", "layer"], drop=True)
    if fitted:
        dataset["projection"] = fitted.projections(scorer, pairs_to_fit(items), [site]).array(PROJECTION)
    return dataset.assign_attrs(
        result="patching", layer=layer, region=region, interventions=len(scores.having("kind")), split=split
    )


def analysed(_: Design, scores: xr.Dataset) -> xr.Dataset:
    """A confirmation's or an exploration's scores, with their contrasts."""
    return scores.assign(contrasts(scores))


def patch_map(
    design: Design,
    scorer: Scorer,
    regions: Sequence[str],
    kinds: Sequence[str],
    component: str,
    fits: Fits = NO_FITS,
) -> xr.Dataset:
    """Patch the development families at each of these regions, in one component of every block."""
    families = prompts.build(design, design.development, scorer.checkpoint, regions)
    places, items = sites.sweep(component, scorer.checkpoint), Cells.join(families)
    within = Fitted(fits["subspace"]) if fits else None
    groups = [
        queries(design, family, region, places, kinds, fitted=within) for region in regions for family in families
    ]
    forecast.announce(scorer, Cells.join(groups[:: len(families)]).values, len(families))
    scores = scorer.score(groups, "Regions × families", _stem(items))
    dataset = _patch_dataset(design, items, scores, regions, scorer, within)

    def known_outcome(region: str, layer: int) -> str:
        """What a patch here must do, if that is known before it is run, or else OPEN."""
        is_carried = scorer.checkpoint.reaches_later_tokens(Site(layer, (), component))
        if _ends_before_gap(items, region) or (region != "end" and not is_carried):
            return foregone.IDLE
        if is_carried or layer < scorer.checkpoint.blocks - 1:
            return foregone.OPEN
        return foregone.at_the_last_block(region, is_whole_output=component == "residual" and not within)

    dataset["foregone"] = foregone.variable(regions, range(scorer.checkpoint.blocks), known_outcome)
    dataset.attrs |= {"result": "map", "title": "Map", "split": "development", "patched": component}
    return dataset.assign(contrasts(dataset))


def _ends_before_gap(items: Cells[Item], region: str) -> bool:
    """Whether the region ends before the gap in every item."""
    return all(item.pair.sites[region] < item.pair.gap[0] for item in items.values)


def queries(
    design: Design,
    items: Cells[Item],
    region: str,
    places: Cells[Site],
    kinds: Sequence[str],
    ancillary: bool = False,
    fitted: Fitted | None = None,
) -> Cells[Query]:
    """Baselines, labelled by `condition`, and patches in both directions, labelled by `kind`.

    With `fitted`, patches stay within its subspace, and one more kind, `whole`, patches the whole state.
    With `ancillary`, each query also reads the log probabilities of the study's two ancillary tokens at the site.
    """
    draws = design.study.controls.random_directions
    variants = [(kind, draw) for kind in kinds for draw in range(draws if kind == "random" else 1)]
    variants += [("whole", 0)] if fitted else []

    def query(item: Item, condition: str, *edits: Edit) -> Query:
        site = item.pair.site(condition, region)
        probes = [Probe(text, site.at[0], token) for text, token in item.ancillary.items() if ancillary]
        return Query(site.prompt, (*item.candidates, *probes), edits)

    cells = [
        ({"region": region, **labels, "condition": condition}, query(item, condition))
        for (labels, item), condition in itertools.product(items, CONDITIONS)
    ]
    for (labels, item), (where, place), direction, (kind, draw) in itertools.product(
        items, places, DIRECTIONS, variants
    ):
        donor, recipient = direction.split("_to_")
        in_recipient, in_donor = item.pair.site(recipient, region), item.pair.site(donor, region)
        lexical = item.lexical.site(recipient, region)
        seed = _seed(design, labels, direction, draw)
        if fitted:
            edit = fitted.edit(
                kind, NamedSite(region, place), labels["family"], in_recipient, Swap(in_donor), seed, lexical
            )
        else:
            edit = controls.edit(kind, place, in_recipient, Swap(in_donor), seed, lexical)
        patch = {**where, "direction": direction, "kind": kind, "draw": draw}
        cells.append(({"region": region, **labels, **patch}, query(item, recipient, edit)))
    return Cells(cells)


def _seed(design: Design, labels: Labels, direction: str, draw: int = 0) -> int:
    """The seed of a random direction, which questions and constructions share."""
    parts = [design.study.seeds.random, labels["family"], labels["reversal"], direction]
    if draw > 0:  # the first draw leaves its number out, so that its seed is the one in V4's protocol
        parts.append(draw)
    return controls.random_seed(*parts)


def _stem(items: Cells[Item]) -> int:
    """Count the leading tokens that all prompts share, and that lie wholly within the demonstrations."""
    return len(os.path.commonprefix([item.pair.prompts["clean"].tokens[: item.stem] for item in items.values]))  # noqa: RUF071


def _frame(design: Design, items: Cells[Item]) -> xr.Dataset:
    """The variables that every result has: the candidates' tokens, and the right answers."""
    sign = labelled(design.study.answer_sign(), "+1 where the first participant is the right answer, else -1")
    sign.attrs |= {"gate_fraction": design.study.gate.fraction, "strata": sign.size}
    candidates = items.spread("candidate", lambda item: {each.name: each.tokens for each in item.candidates})
    tokens = candidates.array("token id, or -1", along=["token"], fill=-1)
    coords = {"answer_sign": sign, "token": range(tokens.sizes["token"])}
    return xr.Dataset({"candidate_token": tokens}, coords, {"demonstrations": design.demonstrations})


def _logp(stage: str, scores: Cells[Score]) -> dict[str, xr.DataArray]:
    """Each candidate's log probability, whole and token by token, under names that begin with `stage`."""
    tokens = scores.spread("candidate", lambda score: score.candidates)
    return {
        f"{stage}_logp": tokens.map(sum).array(f"{stage} log probability of the candidate", "nats"),
        f"{stage}_token_logp": tokens.array(f"{stage} log probability of each of its tokens", "nats", along=["token"]),
    }


def _patch_dataset(
    design: Design,
    items: Cells[Item],
    scores: Cells[Score],
    regions: Sequence[str],
    scorer: Scorer,
    fitted: Fitted | None,
) -> xr.Dataset:
    """Baselines and patches as a Dataset, with the study's weights. Several random draws are averaged."""
    study, patched = design.study, scores.having("kind")
    kinds = dict.fromkeys(labels["kind"] for labels, _ in patched)
    by_kind = {kind: _readings(design, "patched", patched.where("kind", kind)) for kind in kinds}
    whole = by_kind.pop("whole", xr.Dataset())
    means = [each.mean("draw", skipna=False, keep_attrs=True) for each in by_kind.values()]
    dataset = _frame(design, items).assign(_readings(design, "baseline", scores.having("condition")))
    dataset = dataset.assign(xr.concat(means, "kind")).assign(_items(design, items, regions, scorer))
    if fitted:
        logp = whole["patched_logp"].squeeze(["kind", "draw"], drop=True)
        dataset["whole_logp"] = labelled(logp, "log probability of the candidate, with the whole state patched", "nats")
        folds = xr.DataArray([fitted.folds[name] for name in dataset["family"].values], dims="family")
        dataset = dataset.assign(fold=labelled(folds, FOLD)).assign_attrs(fitted.attrs)
    if "random" in kinds and study.controls.random_directions > 1:
        dataset["random_logp"] = by_kind["random"]["patched_logp"].squeeze("kind", drop=True).drop_vars("draw")
    dataset["contrast_weight"] = labelled(study.weights(), "weight of E in each contrast")
    dataset["component_weight"] = labelled(study.component_weights(), "weight of E in each component")
    if study.ancillary and "patched_ancillary" in dataset:
        marks = dataset["construction"].isin(study.ancillary.counterfactual).astype(int)
        dataset["ancillary_counterfactual"] = labelled(
            marks, "1 where the sentence does not go on as that contrast supposes"
        )
    # A coordinate's attributes stay with any subset of the variables.
    is_v4 = are_v4s(contrast_weight=study.weights(), component_weight=study.component_weights())
    dataset["answer_sign"].attrs |= {"weights": "V4" if is_v4 else "the study's own", **design.interval_rule.attrs}
    return dataset.assign_attrs(design.interval_rule.attrs)


def _readings(design: Design, stage: str, scores: Cells[Score]) -> xr.Dataset:
    """All that was read from the `baseline` queries, or from the `patched` ones."""
    found = _logp(stage, scores)
    if stage == "patched":
        found["patch_norm"] = scores.map(lambda score: score.norms[0]).array("L2 norm of the state's change")
    if design.study.ancillary and scores.values[0].probes:
        one, other = design.study.ancillary.tokens
        contrast = scores.map(lambda score: score.probes[one] - score.probes[other])
        found[f"{stage}_ancillary"] = contrast.array(f"log p({one!r}) − log p({other!r}) at the site", "nats")
    return xr.Dataset(found)


def _items(design: Design, items: Cells[Item], regions: Sequence[str], scorer: Scorer) -> dict[str, xr.DataArray]:
    """The variables that say what the model was given: prompts, sites and seeds."""

    def by_region(value: Callable[[Item, int], Any]) -> Cells[Any]:
        cells = itertools.product(regions, items)
        return Cells(({"region": r, **labels}, value(item, item.pair.sites[r])) for r, (labels, item) in cells)

    def by_position(item: Item) -> dict[str, list[int]]:
        clean = item.pair.prompts["clean"].tokens
        return {"clean": [*clean], "gap": [-1 if at in item.pair.gap else token for at, token in enumerate(clean)]}

    decode = scorer.checkpoint.tokenizer.decode
    tokens = items.spread("condition", by_position)
    site_tokens = by_region(lambda item, at: decode([item.pair.prompts["clean"].tokens[at]]))
    token_ids = tokens.array("token id at each position id, or -1", along=["position"], fill=-1)
    return {
        "prompt": items.spread("condition", lambda item: item.texts).array(_PROMPT),
        "prompt_token": token_ids.astype(np.int32),
        "site_position": by_region(lambda _, at: at).array("the site's position id"),
        "site_token": site_tokens.array("the token at the site"),
        "random_seed": _seeds(design, items).array("first random seed, in hex"),
    }


def _seeds(design: Design, items: Cells[Item]) -> Cells[str]:
    """The seed of each family's first random direction, by reversal and direction."""
    families = dict.fromkeys(labels["family"] for labels, _ in items)
    cells = []
    for family, reversal, direction in itertools.product(families, REVERSALS, DIRECTIONS):
        labels = {"family": family, "reversal": reversal, "direction": direction}
        cells.append((labels, f"{_seed(design, labels, direction):016x}"))
    return Cells(cells)
