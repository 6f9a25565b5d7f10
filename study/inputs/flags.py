"""What a command's flags say of the patch, over what the study file says."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..errors import Refusal
from .files import TextFile
from .subspace import Flags


@dataclass(frozen=True)
class PatchFlags:
    """Each is empty unless it was given."""

    sites: Sequence[str] = ()
    edit: str | None = None
    doses: Sequence[float] = ()
    subspace: Flags = field(default_factory=dict)
    direction: str | None = None
    to: Sequence[str] = ()
    circuit: int | TextFile | None = None  # a size, or a file
    steps: int | None = None  # of the attribution that a size is taken from
    searched: Sequence[int] = ()  # the steps of each `circuit` that the run has finished; not a flag

    @property
    def describe_a_patch(self) -> bool:
        return bool(self.sites or self.edit or self.doses or self.subspace or self.to)

    @property
    def describe_a_test(self) -> bool:
        """Whether any says what is done, and not only in which direction."""
        return self.describe_a_patch or self.circuit is not None


@dataclass(frozen=True)
class MapFlags:
    """Which sites a map sweeps."""

    regions: Sequence[str] = ()
    component: str = "residual"
    controls: bool = False
    tokens: bool = False  # every token, in place of regions
    window: int = 1  # blocks that are patched together
    screen: int | None = None  # how many sites to patch, of those with the largest estimates

    @property
    def further(self) -> dict[str, int]:
        """The last three, where they were given, for a request and for a result's attributes."""
        given = {"tokens": int(self.tokens), "window": self.window if self.window > 1 else 0, "screen": self.screen}
        return {name: value for name, value in given.items() if value}


def refuse_for_pairs_only(**given: object) -> None:
    """Refuse any of these flags that was given, in a kind of study that lacks them."""
    for name, value in given.items():
        if value:
            raise Refusal(f"--{name} is for a study of minimal pairs. Leave it out.")
