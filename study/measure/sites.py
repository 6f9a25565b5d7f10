"""Sites as users name them, and the sites that a map sweeps."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from patchstudy.traces.job.graph import Receiver
from patchstudy.traces.job.sites import BY_HEAD, PROJECTED, Site

from ..errors import Refusal
from .cells import Cells

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_SITE = re.compile(
    r"""
    (?P<region> \w+(?:\.first|\.all)? | -[1-9][0-9]{0,3} ) @
    (?: embedding
      | (?P<layer>[0-9]{1,4}) (?: -(?P<last>[0-9]{1,4}) )?
        (?: \.(?P<module>attention|mlp) | \.(?P<head>[0-9]{1,4}) (?: \.(?P<projected>[qkv]) )? )?
    )
    """,
    re.VERBOSE,
)
_RECEIVER = re.compile(r"logits|(?P<layer>[0-9]{1,4})\.(?:mlp|(?P<head>[0-9]{1,4})\.(?P<part>[qkv]))")


@dataclass(frozen=True)
class NamedSite:
    """A site in one block, as users write it: `subject@3`, `subject.all@3.mlp` or `end@9.9.q`."""

    region: str  # with any `.first` or `.all`; or one token, counted from the end, as in `-2`
    place: Site  # in the model; its tokens are the region's, which each prompt gives

    def __str__(self) -> str:
        return written([self])

    @property
    def is_a_span(self) -> bool:
        """Whether it has every token of its region."""
        return self.region.endswith(".all")

    @property
    def order(self) -> tuple[object, ...]:
        """Sorts sites as a forward reaches them."""
        return self.place.point, self.place.head, self.region

    def require_in(self, checkpoint: Checkpoint) -> None:
        """Refuse a site that this model does not have."""
        place, model = self.place, checkpoint.source.location
        require_component(place.component, checkpoint)
        if place.layer >= checkpoint.blocks:
            raise Refusal(f"{self}: the blocks of {model} run from 0 to {checkpoint.blocks - 1}.")
        heads = checkpoint.heads_at(place)
        if not heads:
            raise Refusal(f"{self}: block {place.layer} of {model} has no {place.component} of its own to patch.")
        if place.head >= heads:
            kind = "key-value heads" if place.component in ("k", "v") else "heads"
            raise Refusal(f"{self}: the {kind} of {model} run from 0 to {heads - 1}.")


def parse(text: str) -> list[NamedSite]:
    """Read a site. One with a range of blocks gives a site in each."""
    parts = _SITE.fullmatch("".join(text.lower().split()).replace("–", "-"))
    if not parts:
        raise Refusal(
            f"{text!r:.60} is not a site. Write REGION@BLOCK for a block's output, or add .attention, .mlp or "
            ".HEAD, as in end@9.9. All count from 0. "
            "Other forms: subject.first@3, subject.all@3-7, subject@embedding and end@9.9.q."
        )
    if not parts["layer"]:
        return [NamedSite(parts["region"], Site(0, (), "embedding"))]
    layers = range(int(parts["layer"]), int(parts["last"] or parts["layer"]) + 1)
    if not layers:
        raise Refusal(f"{text!r:.60}: write a range of blocks from the lower to the higher.")
    component = parts["module"] or parts["projected"] or ("head" if parts["head"] else "residual")
    return [NamedSite(parts["region"], Site(layer, (), component, int(parts["head"] or 0))) for layer in layers]


def written(sites: list[NamedSite]) -> str:
    """The inverse of `parse`."""
    region, place = sites[0].region, sites[0].place
    if place.component == "embedding":
        return f"{region}@embedding"
    parts = [f"{place.layer}-{sites[-1].place.layer}" if len(sites) > 1 else str(place.layer)]
    if place.component in BY_HEAD:
        parts.append(str(place.head))
    if place.component not in ("head", "residual"):
        parts.append(place.component)
    return f"{region}@{'.'.join(parts)}"


def in_order(texts: Iterable[str]) -> list[NamedSite]:
    """Parse sites, and give each once, in the order in which a forward reaches them."""
    return sorted({site for text in texts for site in parse(text)}, key=lambda site: site.order)


def tidied(texts: Iterable[str]) -> tuple[str, ...]:
    """These sites, each once, in one spelling and in that order. A range stays a range."""
    ranges = sorted(map(parse, texts), key=lambda sites: (sites[0].order, len(sites)))
    return tuple(dict.fromkeys(map(written, ranges)))


def receivers(texts: Iterable[str]) -> dict[str, Receiver]:
    """Read receivers, and give each once under its plain spelling, in the order in which a forward reaches them."""
    found = {}
    for text in texts:
        parts = _RECEIVER.fullmatch("".join(text.lower().split()))
        if not parts:
            raise Refusal(
                f"{text!r:.60} is not a receiver. Write logits, BLOCK.mlp, or BLOCK.HEAD.q, .k or .v, as in 9.9.q."
            )
        if not parts["layer"]:
            found["logits"] = Receiver("logits")
        elif parts["head"]:
            layer, head = int(parts["layer"]), int(parts["head"])
            found[f"{layer}.{head}.{parts['part']}"] = Receiver(parts["part"], layer, head)
        else:
            found[f"{int(parts['layer'])}.mlp"] = Receiver("mlp", int(parts["layer"]))

    def order(name: str) -> tuple[object, ...]:
        receiver = found[name]
        return name == "logits", receiver.layer, receiver.component == "mlp", receiver.head, receiver.component

    return {name: found[name] for name in sorted(found, key=order)}


def require_component(component: str, checkpoint: Checkpoint) -> None:
    """Refuse a component that the model lacks. One whose architecture is not in the table has no part of a block."""
    model = checkpoint.source.location
    if component not in ("residual", "embedding") and not checkpoint.heads:
        raise Refusal(
            f"patchstudy does not know where a {checkpoint.architecture} model keeps its {component}. "
            "Patch blocks' outputs, or use an architecture listed in docs/models.md."
        )
    if component == "mlp" and not checkpoint.has_mlp:
        raise Refusal(
            f"{model} has no one mlp: each block adds routed experts to a dense MLP. "
            "Patch its heads, its attention or its blocks' outputs."
        )
    if component == "embedding" and not checkpoint.embedding_width:
        raise Refusal(f"{model} has no one embedding: each block also looks up the token. Patch its blocks' outputs.")
    if component in PROJECTED and not checkpoint.layout["projections"]:
        raise Refusal(f"{model} has no projection that gives each head's {component}. Patch its heads' outputs.")


def sweep(component: str, checkpoint: Checkpoint) -> Cells[Site]:
    """That component in every block that has it, labelled by `layer` and, for heads, by `head`."""
    require_component(component, checkpoint)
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
