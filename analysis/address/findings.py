"""What ADDRESS-BUILD-1 found, in a few sentences."""

from __future__ import annotations

import xarray as xr

from ..wording.estimates import Estimate
from ..wording.parts import Finding, Plot
from ..wording.phrases import listed

_KEPT = "Share of answers kept when block {} is given the state of {}"
_DONORS = {
    "T1": "another phrasing of the same fact",
    "T3": "another fact about the same entity",
    "T4": "an unrelated prompt",
}


def address(dataset: xr.Dataset) -> Finding:
    """Say how often answers were kept under T1 and T4, where the endpoint band starts, and each outcome."""
    band = dataset["layer"].values[dataset["endpoint_band"].values]
    depths = dataset["source"].values
    counted = [depth for depth in depths if depth not in band] or depths[:1]
    ends = sorted({counted[0], counted[-1]})

    def kept(arm: str) -> str:
        """Word an arm's retention at the first and the last depth that count."""
        retention = dataset["retention"].sel(arm=arm)
        return listed([f"{retention.sel(layer=at).item():.0%} at block {at}" for at in ends])

    by_outcome: dict[str, list[str]] = {}
    for component, outcome in dataset["outcome"].to_series().items():
        by_outcome.setdefault(outcome.partition(":")[0], []).append(component)
    outcomes = [f"“{outcome}” for {listed(components)}" for outcome, components in by_outcome.items()]
    sentences = [
        f"Given the state of another phrasing of the same fact, the answer was kept by {kept('T1')}, of "
        f"{dataset.sizes['recipient']} prompts; given an unrelated state, by {kept('T4')}."
    ]
    if len(band):
        sentences.append(f"From block {band[0]} on, the state carries the answer itself.")
    sentences.append(f"The protocol's outcome is {'; '.join(outcomes)}.")
    shown = dataset[["retention", "retention_low", "retention_high", "endpoint_band"]]
    caption = "Answers kept after a transplant, with 95% intervals. Grey blocks carry the answer itself."
    rows = [
        Estimate.of(shown.sel(arm=arm, layer=at), "retention", f"{arm}, block {at}", _KEPT.format(at, donor))
        for arm, donor in _DONORS.items()
        for at in ends
    ]
    over = f"Over {dataset.sizes['recipient']} prompts, with 95% intervals"
    return Finding(sentences, Plot("depth_curves", caption, shown), (), rows, over, sentences[1:])
