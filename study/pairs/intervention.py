"""One test of a study: where it patches, with which edit, and within which subspace."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..errors import Refusal
from ..inputs.files import TextFile
from ..inputs.flags import PatchFlags
from ..inputs.subspace import Directions, Subspace, overridden
from ..measure.sites import NamedSite, in_order, tidied
from .settings import Patch

SWAP = "swap"
MAX_DOSES = 25
MAX_DOSE = 1e6


@dataclass(frozen=True)
class Intervention:
    written: tuple[str, ...] = ()  # its sites, where one may be a range of blocks
    edit: str = SWAP
    doses: tuple[float, ...] = ()  # in ascending order, if it steers
    subspace: Subspace | Directions | None = None

    @classmethod
    def planned(cls, keys: Patch, files: Mapping[str, TextFile]) -> Intervention:
        """The intervention that a study file describes. `files` has any file of directions that it names."""
        subspace: Subspace | Directions | None = keys.subspace
        if keys.directions_file:
            if keys.directions_file not in files:
                raise Refusal(f"The study names {keys.directions_file}, which was not frozen with it.")
            subspace = Directions.of(files[keys.directions_file])
        return cls(tidied(keys.sites), keys.edit, _doses(keys.edit, keys.dose), subspace)

    @classmethod
    def requested(cls, request: Mapping[str, Any], attachment: Callable[[str], TextFile]) -> Intervention:
        """The inverse of `request`. `attachment` gives a file by its hash."""
        within = request.get("subspace")
        subspace: Subspace | Directions | None = None
        if within and within["method"] == "file":
            subspace = Directions.of(attachment(within["sha256"]), within["file"])
        elif within:
            subspace = Subspace.model_validate(within)
        return cls(tuple(request["sites"]), request.get("edit", SWAP), tuple(request.get("dose", ())), subspace)

    def with_flags(self, flags: PatchFlags, constructions: Collection[str]) -> Intervention:
        """The intervention as a command's flags change it."""
        edit = flags.edit or self.edit
        if flags.doses and edit != "steer":
            raise Refusal("--dose is for steering. Add --edit steer.")
        subspace = overridden(self.subspace, flags.subspace)
        if isinstance(subspace, Subspace):
            subspace = subspace.with_fit_on_resolved(constructions)
        written = tidied(flags.sites) or self.written
        return replace(
            self, written=written, edit=edit, doses=_doses(edit, flags.doses or self.doses), subspace=subspace
        )

    @cached_property
    def sites(self) -> list[NamedSite]:
        return in_order(self.written)

    @property
    def regions(self) -> list[str]:
        return list(dict.fromkeys(site.region for site in self.sites))

    @property
    def fitted_subspace(self) -> Subspace | None:
        return self.subspace if isinstance(self.subspace, Subspace) else None

    @property
    def needs_means(self) -> bool:
        return self.edit in ("mean", "steer")

    @property
    def needs_a_fit(self) -> bool:
        return self.needs_means or self.fitted_subspace is not None

    @property
    def how(self) -> dict[str, Any]:
        """All but its sites, as JSON. A swap of the whole state is empty."""
        found: dict[str, Any] = {}
        if self.edit != SWAP:
            found["edit"] = self.edit
        if self.doses:
            found["dose"] = list(self.doses)
        if self.subspace:
            found["subspace"] = self.subspace.request
        return found

    @property
    def request(self) -> dict[str, Any]:
        """The intervention as the history keeps it."""
        return {"sites": list(self.written)} | self.how

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes by which its result names its edit and its subspace."""
        edit = {} if self.edit == SWAP else {"edit": self.edit}
        return edit | (self.subspace.attrs if self.subspace else {})


def _doses(edit: str, given: Sequence[float]) -> tuple[float, ...]:
    """An edit's doses: each once and in order, or 1 if none is given. Only steering has any."""
    if edit != "steer":
        return ()
    if len(given) > MAX_DOSES or not all(math.isfinite(dose) and abs(dose) <= MAX_DOSE for dose in given):
        raise Refusal(f"Give up to {MAX_DOSES} doses, each a number between −{MAX_DOSE:,.0f} and {MAX_DOSE:,.0f}.")
    return tuple(sorted({float(dose) + 0.0 for dose in given or [1]}))  # adding 0.0 makes −0.0 plain
