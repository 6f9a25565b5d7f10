"""What each type of result file is shown with, checked by and exported as."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pandas as pd
import xarray as xr

from . import columns, means, subspaces
from .address import findings as address_findings
from .address import sections as address_sections
from .address import summary as address_summary
from .cells import ResultError, is_noisy
from .pairs import hypotheses as pair_hypotheses
from .pairs import several
from .pairs import verify as pair_verify
from .pairs.circuits import measures as circuit_measures
from .pairs.circuits import sections as circuit_sections
from .pairs.reads import measures as read_measures
from .pairs.reads import sections as read_sections
from .pairs.shown import findings as pair_findings
from .pairs.shown import gate_sections as pair_gate_sections
from .pairs.shown import map_findings as pair_map_findings
from .pairs.shown import map_sections as pair_map_sections
from .pairs.shown import sections as pair_sections
from .spec.reads import READS
from .stats import hypotheses
from .stats.intervals import Rule
from .surprisal import findings as surprisal_findings
from .surprisal import measures as surprisal_measures
from .surprisal import sections as surprisal_sections
from .surprisal import words as surprisal_words
from .v4 import contrasts as v4_contrasts
from .v4 import findings as v4_findings
from .v4 import sections as v4_sections
from .v4 import verify as v4_verify
from .wording.parts import Finding, Methods, Part, stamp

Sections = Callable[[xr.Dataset, bool], Iterator[Part]]


@dataclass(frozen=True)
class ResultType:
    """One row of `RESULTS`, whose key is the `result` attribute of a file."""

    sections: Sections  # in full for a report, or else in brief for a terminal
    verify: Callable[[xr.Dataset], list[str]]  # recomputes from the raw scores, and names each problem
    exported: tuple[str, ...]  # the variables that `export` writes as CSV
    finding: Callable[[xr.Dataset], Finding] = lambda _: Finding([])
    observations: Callable[[xr.Dataset], xr.DataArray] | None = None  # the effect of each patch, for a mixed model
    tables: Callable[[xr.Dataset, bool], dict[str, pd.DataFrame]] = lambda *_: {}  # any others, given `--bits`
    sample: hypotheses.Sampler = hypotheses.family_effects  # the families' values that a hypothesis is judged on
    named_by_tests: Callable[[xr.Dataset], list[str]] = lambda _: []  # further variables for `export`
    is_gate: bool = False  # so it has `passed`, along `model`


def _with_subspace(sections: Sections) -> Sections:
    """These sections, followed by those of any subspace that the patches were confined to."""
    return lambda dataset, full: itertools.chain(sections(dataset, full), subspaces.beside(dataset, full))


_PATCHED = ("baseline_logp", "patched_logp", "family_effect", "projection")
_GATED = ("baseline_logp", "margin")
_VALUES = ("unedited_logp", "baseline_value", "reference_value")
_OF_READS = (*READS, "family_read")
_OF_CIRCUITS = ("circuit_margin", "control_margin", "random_margin", "random_faithfulness")
RESULTS = {
    "development": ResultType(
        v4_sections.development, v4_verify.development, _GATED, v4_findings.development, is_gate=True
    ),
    "patching": ResultType(
        _with_subspace(v4_sections.patching),
        v4_verify.patching,
        _PATCHED,
        v4_findings.patching,
        v4_contrasts.each_patch,
    ),
    "map": ResultType(_with_subspace(v4_sections.patch_map), v4_verify.patching, _PATCHED, v4_findings.patch_map),
    "pair_development": ResultType(
        pair_gate_sections.development, pair_verify.development, _GATED, pair_findings.development, is_gate=True
    ),
    "pair_patching": ResultType(
        pair_sections.patching,
        pair_verify.patching,
        (*_PATCHED, *_VALUES, "patched_value", "generated", *_OF_READS, *_OF_CIRCUITS),
        pair_findings.patching,
        several.effects_of_patches,
        sample=pair_hypotheses.sample,
        named_by_tests=several.outcome_variables,
    ),
    "pair_circuit": ResultType(
        pair_sections.without_patches,
        pair_verify.patching,
        ("baseline_logp", *_OF_READS, *_OF_CIRCUITS),
        pair_findings.without_patches,
        sample=pair_hypotheses.sample,
    ),
    "pair_read": ResultType(
        pair_sections.without_patches,
        pair_verify.patching,
        ("baseline_logp", *_OF_READS),
        pair_findings.without_patches,
        sample=pair_hypotheses.sample,
    ),
    "read_map": ResultType(
        read_sections.map_sections, read_measures.verify, (*READS, "read_mean"), read_sections.map_finding
    ),
    "circuit": ResultType(
        circuit_sections.scored,
        circuit_measures.verify_curve,
        ("edge_score", "unit_score", "curve_margin", "empty_margin"),
        circuit_sections.finding,
    ),
    "pair_baseline": ResultType(
        pair_sections.baseline, pair_verify.baseline, _GATED, pair_findings.baseline, sample=pair_hypotheses.sample
    ),
    "pair_map": ResultType(
        _with_subspace(pair_map_sections.patch_map),
        pair_verify.patch_map,
        ("effect_mean", "direction_effect_mean", "estimated_mean"),
        pair_map_findings.patch_map,
        named_by_tests=several.outcome_variables,
    ),
    "subspace": ResultType(subspaces.sections, subspaces.verify, ("loss",), subspaces.finding),
    "means": ResultType(means.sections, means.verify, (), means.finding),
    "address": ResultType(
        address_sections.address,
        address_summary.verify,
        ("kl", "target_margin", "retention", "donor_answer_rate", "reader_accuracy"),
        address_findings.address,
    ),
    "surprisal": ResultType(
        surprisal_sections.words,
        surprisal_measures.verify_words,
        ("region_surprisal", "prediction_holds"),
        surprisal_findings.words,
        tables=surprisal_words.tables,
    ),
    "surprisal_patches": ResultType(
        surprisal_sections.patches,
        surprisal_measures.verify_patches,
        ("baseline_surprisal", "patched_surprisal", "item_effect"),
        surprisal_findings.patches,
    ),
}


def result_type(dataset: xr.Dataset) -> ResultType:
    """Look up a result's row of `RESULTS`."""
    if dataset.attrs.get("result") not in RESULTS:
        raise ResultError("A result file has lost its attributes. Run `patchstudy audit`, and restore it from a copy.")
    return RESULTS[dataset.attrs["result"]]


def describe(dataset: xr.Dataset, full: bool) -> Iterator[Part]:
    """Everything that is shown of a result: its stamp, finding, hypotheses and sections.

    With `full` false, only what suits a terminal.
    """
    kind = result_type(dataset)
    yield from stamp(dataset)
    yield from kind.finding(dataset).sentences
    yield from hypotheses.table(dataset)
    yield from kind.sections(dataset, full)
    if full and (stated := hypotheses.read(dataset)):
        rule = hypotheses.rule(stated, Rule.of(dataset.attrs).is_studentised, is_noisy(dataset))
        yield Methods("Methods: hypotheses", rule)


def contrasts(dataset: xr.Dataset) -> xr.Dataset:
    """`family_effect`, `effect_mean`, `effect_low` and `effect_high`, by estimate and contrast.

    Minimal pairs also get the share recovered and the interchange accuracy.
    """
    if "pair" in dataset.dims:
        return several.contrasts(columns.prefixed(dataset))
    return v4_contrasts.contrasts(dataset)
