"""A test of what the model does at some sites, with no edit."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Annotated, Any

import pydantic

from patchstudy.traces.job.sites import EVERY_HEAD

from . import parsing
from . import sites as site_names
from .dictionaries import DictionaryFile
from .edits import ZERO
from .files import File
from .patch import Patch
from .reads import ATTENTION, DIRECT, READS, Quantity
from .sites import NamedSite
from .values import ONE_OR_SEVERAL, Value, several


class Read(Value):
    """What the model does there, such as `Read("end@9.9", read="attention", keys="object")`.

    sites  one or several: heads for "attention", blocks' outputs for "lens", and senders at `end` for "direct"
    read   "attention", "lens" or "direct"
    keys   for attention: the region that is attended to, or "bos". Without one, each head's whole pattern is kept.
    given  edits that hold while it is read: a Patch, "zero:end@9.9", or a list of those
    """

    sites: Annotated[tuple[str, ...], ONE_OR_SEVERAL] = ()
    read: Quantity = ATTENTION
    keys: Annotated[str, pydantic.PlainValidator(parsing.keys)] = ""
    given: tuple[Patch, ...] = ()

    def __init__(self, /, sites: Any = (), **keys: Any) -> None:
        super().__init__(sites=sites, **keys)

    @pydantic.field_validator("sites", "given", mode="plain")
    @classmethod
    def _as_a_patch_has_them(cls, given: Any, info: pydantic.ValidationInfo) -> Any:
        if info.field_name == "given":
            return Patch(given=given).given
        with parsing.as_a_fault():
            return site_names.tidied(map(str, several(given)))

    @pydantic.field_validator("read", mode="plain")
    @classmethod
    def _by_name(cls, name: Any) -> Quantity:
        if quantity := READS.get(str(name).strip().lower()):
            return quantity
        raise ValueError(f"choose from {', '.join(READS)}")

    def problems(self) -> Iterator[str]:
        if self.keys and self.read != ATTENTION:
            yield f"keys is for attention, not for the {self.read.noun}"
        for one, other in itertools.combinations(self.named_sites if self.read == ATTENTION else (), 2):
            heads = one.place.head, other.place.head
            is_one_block = (one.region, one.place.layer) == (other.region, other.place.layer)
            if is_one_block and (EVERY_HEAD in heads or heads[0] == heads[1]):
                yield f"sites: {one} and {other} have a head in common, which would count twice"
        for site in self.named_sites:
            if site.place.component not in self.read.components:
                yield f"sites: {self.read} is read at {self.read.sites}, and {site} is none"
            elif self.read == DIRECT and site.region not in ("end", "-1"):
                yield f"sites: only the last token's senders reach the answer directly, so {site} must be at end"

    @property
    def setting(self) -> Patch:
        """A patch with its sites and its given edits, for all that treats those of a read and of a patch alike."""
        states = [re.sub(r"(@[\d-]+)\.pattern", r"\1.attention", site).removesuffix(".pattern") for site in self.sites]
        return Patch(states, edit=ZERO, given=self.given)

    @property
    def is_named(self) -> bool:
        return bool(self.sites)

    @property
    def named_sites(self) -> list[NamedSite]:
        return site_names.in_order(self.sites)

    @property
    def keeps_patterns(self) -> bool:
        return self.read == ATTENTION and not self.keys

    @property
    def files(self) -> list[File]:
        return self.setting.files

    @property
    def used_dictionaries(self) -> list[DictionaryFile]:
        return self.setting.used_dictionaries

    def with_dictionary(self, files: tuple[DictionaryFile, ...]) -> Read:
        """With a study's dictionaries, in any given edit that needs some and has none."""
        return self.replace(given=self.setting.with_dictionary(files).given) if self.given else self

    def frozen(self) -> Read:
        """As a run keeps it: see `Patch.frozen`."""
        return self.replace(given=self.setting.frozen().given)

    def as_written(self) -> dict[str, Any]:
        return self.request | ({"given": [patch.as_written() for patch in self.given]} if self.given else {})

    @property
    def request(self) -> dict[str, Any]:
        further = {"keys": self.keys, "given": [patch.request for patch in self.given]}
        return {"sites": list(self.sites), "read": str(self.read)} | {
            key: each for key, each in further.items() if each
        }

    @property
    def attrs(self) -> dict[str, Any]:
        keys = {"sites": self.where, "read": str(self.read), "keys": self.keys, "given": self.setting.background}
        keys |= {key: value for key, value in self.setting.attrs.items() if key.startswith("dictionary")}
        return {key: value for key, value in keys.items() if value}

    @property
    def where(self) -> str:
        return " + ".join(self.sites)

    @property
    def what(self) -> str:
        """What is read, as in "attention to object"."""
        return self.read.noun + (f" to {self.keys}" if self.keys else "")

    @property
    def how(self) -> str:
        """What follows its sites in a heading."""
        return f", reading the {self.what}" + (f", given {self.setting.background}" if self.given else "")

    def __str__(self) -> str:
        where = f" at {self.where}" if self.sites else ""
        return f"a read of the {self.what}{where}" + (f", given {self.setting.background}" if self.given else "")
