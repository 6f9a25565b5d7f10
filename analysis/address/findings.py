"""What ADDRESS-BUILD-1 found, in a few sentences."""

from __future__ import annotations

import xarray as xr

from ..wording.parts import Finding, Plot
from ..wording.phrases import listed


def address(dataset: xr.Dataset) -> Finding:
    band, depths = dataset["layer"].values[dataset["endpoint_band"].values], dataset["source"].values
    counted = [depth for depth in depths if depth not in band] or depths[:1]

    def kept(arm: str) -> str:
        own = dataset["retention"].sel(arm=arm)
        return listed([f"{own.sel(layer=at).item():.0%} at block {at}" for at in sorted({counted[0], counted[-1]})])

    by_outcome: dict[str, list[str]] = {}
    for component, outcome in dataset["outcome"].to_series().items():
        by_outcome.setdefault(outcome.partition(":")[0], []).append(component)
    sentences = [
        f"Given the state of another phrasing of the same fact, the answer was kept by {kept('T1')}, of "
        f"{dataset.sizes['recipient']} prompts; given an unrelated state, by {kept('T4')}.",
        *[f"From block {first} on, the state carries the answer itself." for first in band[:1]],
        f"The outcome is {'; '.join(f'“{outcome}” for {listed(names)}' for outcome, names in by_outcome.items())}.",
    ]
    shown = dataset[["retention", "retention_low", "retention_high", "endpoint_band"]]
    caption = "Answers kept after a transplant, with 95% intervals. The endpoint band is grey."
    return Finding(sentences, Plot("depth_curves", caption, shown))
