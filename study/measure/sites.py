"""Sites as users name them, and the sites that a map sweeps."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from patchstudy.traces.job.sites import Site

from ..errors import Refusal
from .cells import Cells

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class NamedSite:
    """A site as users write it: `subject@3`, `subject@3.mlp` or `end@9.9`."""

    region: str
    place: Site  # in the model; its tokens are the region's, which each prompt gives

    @classmethod
    def parse(cls, text: str) -> NamedSite:
        if not (parts := re.fullmatch(r"(\w+)@(\d{1,4})(?:\.(attention|mlp|\d{1,4}))?", "".join(text.lower().split()))):
            raise Refusal(
                f"{text!r:.60} is not a site. Write REGION@BLOCK for a block's output, or add .attention, .mlp or "
                ".HEAD, as in end@9.9. All count from 0."
            )
        region, layer, part = parts.groups("residual")
        if part.isdigit():
            return cls(region, Site(int(layer), (), "head", int(part)))
        return cls(region, Site(int(layer), (), part))

    def __str__(self) -> str:
        block = f"{self.region}@{self.place.layer}"
        if self.place.component == "residual":
            return block
        if self.place.component == "head":
            return f"{block}.{self.place.head}"
        return f"{block}.{self.place.component}"

    def require_in(self, checkpoint: Checkpoint) -> None:
        """Refuse a site that this model does not have."""
        require_component(self.place.component, checkpoint)
        limits = {"blocks": (self.place.layer, checkpoint.blocks), "heads": (self.place.head, checkpoint.heads or 1)}
        for name, (asked, count) in limits.items():
            if asked >= count:
                raise Refusal(f"{self}: the {name} of {checkpoint.source.location} run from 0 to {count - 1}.")


def in_order(texts: Iterable[str]) -> list[NamedSite]:
    """Parse sites, and give each once, in the order in which a forward reaches them."""
    return sorted({*map(NamedSite.parse, texts)}, key=lambda site: (site.place.point, site.place.head, site.region))


def require_component(component: str, checkpoint: Checkpoint) -> None:
    """Refuse a component that the model lacks. One whose architecture is not in the table has only blocks' outputs."""
    if component != "residual" and not checkpoint.heads:
        raise Refusal(
            f"patchstudy does not know where a {checkpoint.architecture} model keeps its {component}. "
            "Patch blocks' outputs, or use an architecture listed in docs/models.md."
        )
    if component == "mlp" and not checkpoint.has_mlp:
        raise Refusal(
            f"{checkpoint.source.location} has no one mlp: each block adds routed experts to a dense MLP. "
            "Patch its heads, its attention or its blocks' outputs."
        )


def sweep(component: str, checkpoint: Checkpoint) -> Cells[Site]:
    """That component in every block, labelled by `layer` and, for heads, by `head`."""
    require_component(component, checkpoint)
    layers = Cells(({"layer": layer}, Site(layer, (), component)) for layer in range(checkpoint.blocks))
    if component != "head":
        return layers
    return layers.spread(
        "head", lambda site: {head: Site(site.layer, (), "head", head) for head in range(checkpoint.heads)}
    )


def one_by_one(regions: Iterable[str], component: str, checkpoint: Checkpoint) -> list[list[NamedSite]]:
    """A map's sites, each in a group by itself."""
    return [[NamedSite(region, place)] for region in regions for place in sweep(component, checkpoint).values]
