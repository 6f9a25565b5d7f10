"""Sites and receivers as users name them, and the sites that a map sweeps."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from patchstudy.traces.job.graph import Receiver
from patchstudy.traces.job.sites import BY_HEAD, EVERY_HEAD, Site

from ..errors import Refusal
from .units import PART

EVERYWHERE = "everywhere"  # the region of every token after the BOS, with those that follow the prompt
BOS = "bos"  # as keys
BLOCK_PATTERNS = "patterns"  # the component of a map that edits all of a block's heads' together
REGION = r"\w+(?:\.first|\.all)?|-[1-9][0-9]{0,3}"
_SITE = re.compile(
    f"(?P<region>{REGION})@"
    r"""
    (?: embedding
      | (?P<block>[0-9]{1,4}) \.(?P<part>PART) (?: \.(?P<units>[0-9]{1,8} (?: ,[0-9]{1,8} )*) )?
      | (?P<layer>[0-9]{1,4}) (?: -(?P<last>[0-9]{1,4}) )?
        (?: \.(?P<module>attention|mlp|pattern) | \.(?P<head>[0-9]{1,4}) (?: \.(?P<projected>[qkv]|pattern) )? )?
    )
    """.replace("PART", PART),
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
        return self.place.point, self.place.head, self.region, self.place.units


@lru_cache(maxsize=4096)
def parse(text: str) -> list[NamedSite]:
    """Read a site. One with a range of blocks gives a site in each."""
    parts = _SITE.fullmatch("".join(text.lower().split()).replace("–", "-"))
    if not parts:
        raise Refusal(
            f"{text!r:.60} is not a site. Write REGION@BLOCK for a block's output, or add .attention, .mlp or "
            ".HEAD, as in end@9.9. All count from 0. "
            "Other forms: subject.first@3, subject.all@3-7, subject@embedding, end@9.9.q, end@9.9.pattern, "
            "end@3.neuron.12,40 and end@3.feature.12."
        )
    if parts["part"]:
        units = sorted(set(map(int, parts["units"].split(",")))) if parts["units"] else []
        return [NamedSite(parts["region"], Site(int(parts["block"]), (), parts["part"], units=tuple(units)))]
    if not parts["layer"]:
        return [NamedSite(parts["region"], Site(0, (), "embedding"))]
    layers = range(int(parts["layer"]), int(parts["last"] or parts["layer"]) + 1)
    if not layers:
        raise Refusal(f"{text!r:.60}: write a range of blocks from the lower to the higher.")
    component = parts["module"] or parts["projected"] or ("head" if parts["head"] else "residual")
    head = EVERY_HEAD if parts["module"] == "pattern" else int(parts["head"] or 0)
    return [NamedSite(parts["region"], Site(layer, (), component, head)) for layer in layers]


def written(sites: list[NamedSite]) -> str:
    """The inverse of `parse`."""
    region, place = sites[0].region, sites[0].place
    if place.component == "embedding":
        return f"{region}@embedding"
    parts = [f"{place.layer}-{sites[-1].place.layer}" if len(sites) > 1 else str(place.layer)]
    if place.component in BY_HEAD and place.head != EVERY_HEAD:
        parts.append(str(place.head))
    if place.component not in ("head", "residual"):
        parts.append(place.component)
    if place.units:
        parts.append(",".join(map(str, place.units)))
    return f"{region}@{'.'.join(parts)}"


def in_order(texts: Iterable[str]) -> list[NamedSite]:
    """Parse sites, and give each once, in the order in which a forward reaches them."""
    return list(_in_order(tuple(texts)))


@lru_cache(maxsize=1024)
def _in_order(texts: tuple[str, ...]) -> list[NamedSite]:
    return sorted({site for text in texts for site in parse(text)}, key=lambda site: site.order)


def tidied(texts: Iterable[str]) -> tuple[str, ...]:
    """These sites, each once, in one spelling and in that order. A range stays a range, and a block's units join."""
    every = list(map(parse, texts))
    units: dict[NamedSite, set[int]] = {}
    for site in (sites[0] for sites in every if sites[0].place.units):
        units.setdefault(NamedSite(site.region, site.place.whole), set()).update(site.place.units)
    ranges = [sites for sites in every if not sites[0].place.units]
    ranges += [[replace(site, place=replace(site.place, units=tuple(sorted(each))))] for site, each in units.items()]
    ranges.sort(key=lambda sites: (sites[0].order, len(sites)))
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


@lru_cache(maxsize=1024)  # a map asks for each of its patches
def receivers_in_order(texts: tuple[str, ...]) -> tuple[Receiver, ...]:
    return tuple(receivers(texts).values())


@dataclass(frozen=True)
class Sweep:
    """The sites of a map: one component of each block in turn, at each region or token."""

    regions: Sequence[str] = ()
    component: str = "residual"
    controls: bool = False
    tokens: bool = False  # every token, in place of regions
    window: int = 1  # blocks that are patched together
    screen: int | None = None  # how many sites to patch, of those with the largest estimates

    @property
    def has_heads(self) -> bool:
        return self.component in BY_HEAD

    @property
    def dims(self) -> list[str]:
        """The dimensions along which a map has its sites."""
        return ["region", "layer", "head"] if self.has_heads else ["region", "layer"]

    @property
    def further(self) -> dict[str, int]:
        """`tokens`, `window` and `screen`, where they were given, for a request and for a result's attributes."""
        given = {"tokens": int(self.tokens), "window": self.window if self.window > 1 else 0, "screen": self.screen}
        return {name: value for name, value in given.items() if value}
