"""Where and how a model runs. None of this is part of a study, and all of it is recorded."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Options:
    """None means not given: a later stage then takes the value from the run's record."""

    engine: str | None = None
    remote: bool | None = None
    device: str | None = None
    device_map: str | None = None
    max_memory: list[str] | None = None
    batch_size: int | None = None
    allow_reduced_precision: bool | None = None
    disclose: str | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None and key != "disclose"}

    def over(self, recorded: dict[str, Any]) -> Options:
        base = Options(**recorded)
        if self.device or self.device_map or self.remote:  # one placement replaces another whole
            base = replace(base, remote=None, device=None, device_map=None, max_memory=None)
        return replace(base, **self.settings, disclose=self.disclose)
