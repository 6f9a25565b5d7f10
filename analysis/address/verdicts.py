"""The record's five gate conditions and four outcomes, for each component.

Only the record's depths before the endpoint band count. The study file holds the thresholds.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from ..cells import labelled

CONDITIONS = ["1", "2", "3", "4", "5", "5_added_controls"]
RIVALS = {"relation": ["T3"], "entity": ["T2"], "binding": ["T2", "T3"]}
ADDED_CONTROLS = ["mean_shift", "noise_target", "shuffled_pair"]
Rule = Mapping[str, float]
Finding = tuple[str, str]  # pass, fail or unresolved, and the numbers behind it


def _reaches(value: float, threshold: float) -> bool:
    return bool(value >= threshold - 1e-9)  # 0.9 − 0.7 must reach 0.2


def _finding(holds: bool, basis: str) -> Finding:
    return "pass" if holds else "fail", basis


def endpoint_band(donor_answer_rate: xr.DataArray, threshold: float) -> xr.DataArray:
    """Flag the layers from the first at which an unrelated donor's answer is given as often as the threshold."""
    reached = donor_answer_rate.sel(arm="T4", drop=True) >= threshold - 1e-9
    return labelled(reached.cumsum("layer") > 0, "the state carries the answer: no evidence about addresses")


def transport(retention: xr.DataArray, donor_answer_rate: xr.DataArray) -> xr.DataArray:
    """What a transplant mostly does. Of those that lose the answer, do most give the donor's?

    The record asks that of wrong-binding donors only, since T1's answer is the recipient's own.
    """
    harm = xr.where(donor_answer_rate >= (1 - retention) / 2, "value transport", "address-level incompatibility")
    reading = xr.where(retention >= 0.5, "answer retained", harm.where(harm["arm"] != "T1", "answer lost"))
    return labelled(reading, "reading of the donor-answer rate")


def with_t1_relabelled(dataset: xr.Dataset) -> xr.Dataset:
    """Read T1's lost answers as "answer lost". A run of format 1 may have labelled them as a wrong-binding arm's."""
    if "transport" not in dataset:
        return dataset
    stored = dataset["transport"]
    return dataset.assign(
        transport=stored.where((stored["arm"] != "T1") | (stored == "answer retained"), "answer lost")
    )


def causal(retention: xr.DataArray, rivals: Sequence[str], rule: Rule) -> list[Finding]:
    """Conditions 1 to 3, from retention at the depths that count. 2 and 3 are judged at the last of them."""
    if retention.sizes["layer"] < 2:
        return [("unresolved", "fewer than two depths lie before the endpoint band")] * 3
    t1 = retention.sel(arm="T1").values
    last = retention.isel(layer=-1)
    leads = {arm: t1[-1] - last.sel(arm=arm).item() for arm in rivals}
    t4 = last.sel(arm="T4").item()
    where = f"at layer {last['layer'].item()}"
    return [
        _finding(
            _reaches(t1.max() - t1[0], rule["gain"]) and _reaches(t1.max(), rule["neutral"]),
            f"T1 retention starts at {t1[0]:.2f} and reaches {t1.max():.2f}",
        ),
        _finding(
            _reaches(min(leads.values()), rule["lead"]),
            f"T1 leads {' and '.join(f'{arm} by {lead:.2f}' for arm, lead in leads.items())} {where}",
        ),
        _finding(_reaches(rule["t4_retention"], t4), f"T4 retention is {t4:.2f} {where}"),
    ]


def representational(same: xr.DataArray, transfer: xr.DataArray, threshold: float, rule: Rule) -> list[Finding]:
    """Judge conditions 4 and 5, and 5 against the added controls, from same-layer and cross-layer accuracy.

    They are judged at the neighbouring depths where both readers reach `threshold` and identity transfer loses most.
    """
    accuracy = same.to_series().to_dict()
    pairs = [pair for pair in itertools.pairwise(accuracy) if all(_reaches(accuracy[at], threshold) for at in pair)]
    if not pairs:
        why = "too few examples for each class" if same.isnull().any() else "no two neighbouring readers count"
        return [("unresolved", why)] * 3
    scores = {pair: transfer.sel(source=pair[0], target=pair[1]).to_series() for pair in pairs}
    pair = max(pairs, key=lambda pair: accuracy[pair[1]] - scores[pair]["identity"])
    score = scores[pair]
    first = same.values[0]
    best = same.values.max()
    loss = accuracy[pair[1]] - score["identity"]
    recovered = score["procrustes"] - score["identity"]
    fourth = _finding(
        best > first + 1e-9 and _reaches(loss, rule["loss"]),
        f"readability goes from {first:.2f} to {best:.2f}; identity loses {loss:.2f} from layer {pair[0]} to {pair[1]}",
    )
    if not _reaches(loss, rule["loss"]):
        no_loss = ("unresolved", "identity transfer leaves no loss to recover")
        return [fourth, no_loss, no_loss]
    rival = score[ADDED_CONTROLS].idxmax()
    return [
        fourth,
        _finding(
            _reaches(recovered, rule["recovery"] * loss), f"Procrustes recovers {recovered:.2f} of that {loss:.2f}"
        ),
        _finding(
            _reaches(score["procrustes"] - score[rival], rule["controls"]),
            f"Procrustes scores {score['procrustes']:.2f}, and {rival} {score[rival]:.2f}",
        ),
    ]


def outcome(t1: np.ndarray, findings: Sequence[Finding], rule: Rule) -> str:
    """Name the record's outcome, from T1's retention at the depths that count and the findings in their order."""
    passed = [verdict == "pass" for verdict, _ in findings]
    if len(t1) and _reaches(t1[0], rule["neutral"]):
        return "already neutral: the address is established earlier than supposed"
    if len(t1) > 1 and not _reaches(t1.max(), rule["neutral"]):
        return "never neutral before the endpoint band: trajectories stay distinct"
    if all(passed[:5]):
        return "progressive construction through changing representations supported"
    if all(passed[:3]):
        return "progressive functional convergence supported, changing charts unresolved"
    return "unresolved"


def verdicts(summary: xr.Dataset, rule: Rule) -> xr.Dataset:
    """Judge every condition for each component, and give its outcome."""
    depths = [depth for depth in summary["source"].values if not summary["endpoint_band"].sel(layer=depth)]
    counted = summary.sel(layer=depths)
    findings, outcomes = [], []
    for component in summary["component"].values:
        scores = counted.sel(component=component)
        threshold = scores["reader_threshold"].item()
        found = causal(scores["retention"], RIVALS[component], rule)
        found += representational(scores["reader_accuracy"], scores["transfer_accuracy"], threshold, rule)
        findings.append(found)
        outcomes.append(outcome(scores["retention"].sel(arm="T1").values, found, rule))
    coords = {"component": summary["component"].values, "condition": CONDITIONS}
    table = np.array(findings)
    return xr.Dataset(
        {
            "verdict": labelled(xr.DataArray(table[..., 0], coords), "pass, fail or unresolved"),
            "verdict_basis": labelled(xr.DataArray(table[..., 1], coords), "the numbers behind the verdict"),
            "outcome": labelled(xr.DataArray(outcomes, {"component": coords["component"]}), "the record's outcome"),
        }
    )
