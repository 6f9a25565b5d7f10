"""The sites that a model has: refusing one that it lacks, and listing them for a map."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from patchstudy.analysis.spec.sites import BLOCK_PATTERNS, NamedSite
from patchstudy.traces.job.sites import BY_HEAD, EVERY_HEAD, PROJECTED, Site

from ..errors import Refusal
from .cells import Cells

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


def require_site(site: NamedSite, checkpoint: Checkpoint) -> None:
    """Refuse a site that this model does not have."""
    place, model = site.place, checkpoint.source.location
    require_component(place.component, checkpoint)
    if place.layer >= checkpoint.blocks:
        raise Refusal(f"{site}: the blocks of {model} run from 0 to {checkpoint.blocks - 1}.")
    if place.component == "neuron" and not checkpoint.neurons[place.layer]:
        raise Refusal(f"{site}: block {place.layer} of {model} has routed experts, and so no one set of neurons.")
    if place.units and place.units[-1] >= (count := checkpoint.width(place.whole)):
        raise Refusal(f"{site}: the {place.component.rpartition('.')[2]}s there run from 0 to {count - 1:,}.")
    heads = checkpoint.heads_at(place)
    if not heads:
        raise Refusal(f"{site}: block {place.layer} of {model} has no {place.component} of its own to patch.")
    if place.head >= heads:
        kind = "key-value heads" if place.component in ("k", "v") else "heads"
        raise Refusal(f"{site}: the {kind} of {model} run from 0 to {heads - 1}.")


def require_component(component: str, checkpoint: Checkpoint) -> None:
    """Refuse a component that the model lacks. One whose architecture is not in the table has no part of a block."""
    model = checkpoint.source.location
    if component not in ("residual", "feature", "embedding") and not checkpoint.heads:
        raise Refusal(
            f"patchstudy does not know where a {checkpoint.architecture} model keeps its {component}. "
            "Patch blocks' outputs, or use an architecture of the tree engine (docs/models.md)."
        )
    if component == "pattern" and checkpoint.layout["window_is_built_in"] and checkpoint.heads == 2:
        raise Refusal(f"{model} has two heads, so a mask for each could not be told from its two kinds of mask.")
    if component in ("mlp", "mlp.feature") and not checkpoint.has_mlp:
        raise Refusal(
            f"{model} has no one mlp: each block adds routed experts to a dense MLP. "
            "Patch its heads, its attention or its blocks' outputs."
        )
    if component == "embedding" and not checkpoint.embedding_width:
        raise Refusal(f"{model} has no one embedding: each block also looks up the token. Patch its blocks' outputs.")
    if component in PROJECTED and not checkpoint.heads_at(Site(0, (), "q")):
        raise Refusal(f"{model} has no projection that gives each head's {component}. Patch its heads' outputs.")


def sweep(component: str, checkpoint: Checkpoint) -> Cells[Site]:
    """That component in every block that has it, labelled by `layer` and, for heads, by `head`."""
    require_component("pattern" if component == BLOCK_PATTERNS else component, checkpoint)
    if component == BLOCK_PATTERNS:
        return Cells(({"layer": layer}, Site(layer, (), "pattern", EVERY_HEAD)) for layer in range(checkpoint.blocks))
    places = [Site(layer, (), component) for layer in range(checkpoint.blocks)]
    layers = Cells(({"layer": place.layer}, place) for place in places if checkpoint.heads_at(place))
    if component not in BY_HEAD:
        return layers
    counts = {checkpoint.heads_at(place) for place in layers.values}
    if len(counts) > 1:
        raise Refusal(
            f"The blocks of {checkpoint.source.location} differ in how many heads have a {component}, so those make "
            "no map. Give them to `explore --site`."
        )
    return layers.spread("head", lambda place: {head: replace(place, head=head) for head in range(max(counts))})


def windows(places: Cells[Site], size: int) -> Cells[list[Site]]:
    """Each of a sweep's places, with the same in the blocks above it: `size` blocks, as far as there are any."""
    every = set(places.values)

    def window(place: Site) -> list[Site]:
        above = (replace(place, layer=place.layer + step) for step in range(size))
        return [each for each in above if each in every]

    return places.map(window)


def one_by_one(regions: Iterable[str], component: str, checkpoint: Checkpoint) -> list[list[NamedSite]]:
    """A map's sites, each in a group by itself."""
    return [[NamedSite(region, place)] for region in regions for place in sweep(component, checkpoint).values]
