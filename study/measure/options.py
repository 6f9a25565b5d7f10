"""Where and how a model runs. None of this is part of a study, and all of it is recorded."""

from __future__ import annotations

import re
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ..errors import Refusal


class Options(BaseModel):
    """None means not given: a later stage then takes the value from the run's record."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    engine: Literal["tree", "literal"] | None = None
    remote: bool | None = None
    device: str | None = None
    device_map: str | None = None
    max_memory: list[str] | None = None
    batch_size: int | None = Field(default=None, ge=1, le=64)
    allow_reduced_precision: bool | None = None
    disclose: str | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude={"disclose"})

    def over(self, recorded: dict[str, Any]) -> Options:
        if self.device or self.device_map or self.remote:  # one placement replaces another whole
            recorded = recorded | dict.fromkeys(["remote", "device", "device_map", "max_memory"])
        return Options(**recorded | self.settings, disclose=self.disclose)

    def limits(self) -> dict[Any, str] | None:
        """A device map's limits, as accelerate takes them. Refuses placements that contradict one another."""
        if sum(map(bool, [self.remote, self.device, self.device_map])) > 1:
            raise Refusal("Give only one of --remote, --device and --device-map.")
        if self.max_memory and not self.device_map:
            raise Refusal("--max-memory limits a device map: add --device-map auto.")
        limits: dict[Any, str] = {}
        for text in self.max_memory or ():
            if not (parts := re.fullmatch(r"(cpu|\d+)=(\d+(?:\.\d+)?[KMG]i?B)", text)):
                raise Refusal(f"--max-memory {text} is not understood. Write it as cpu=30GB, or 0=70GiB for a GPU.")
            limits[int(parts[1]) if parts[1].isdigit() else parts[1]] = parts[2]
        return limits or None
