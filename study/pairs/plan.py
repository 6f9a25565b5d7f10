"""What a study of minimal pairs will do, in words, for its preregistration."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import pandas as pd

from patchstudy.analysis import subspaces
from patchstudy.analysis.pairs.intervals import Rule
from patchstudy.analysis.wording.parts import Heading, Part, Table
from patchstudy.analysis.wording.phrases import SPACES, listed, with_spaces_shown, with_weights

from ..measure.fitting import attributes
from .design import Design, regions_of


def plan(design: Design, _blocks: Mapping[str, int]) -> Iterator[Part]:
    """The preregistration's sections, in order."""
    yield from _materials(design)
    yield from _sites(design)
    yield from _gate(design)
    yield from _controls(design)
    yield from _analysis(design)


def _materials(design: Design) -> Iterator[Part]:
    yield Heading("Materials")
    summary = (
        f"{len(design.pairs)} minimal pairs in {design.count(design.pairs)} families, with the regions "
        f"{', '.join(regions_of(design.pairs))}. An answer scores as the sum of its tokens' log probabilities."
    )
    if design.shipped:
        summary += " The pairs are model-written, and people have not validated them."
    yield summary
    rows = []
    for construction in design.constructions:
        first = next(pair for pair in design.pairs if pair.construction == construction)
        for condition, prompt in first.prompts.items():
            answer = first.answers[condition]
            rows.append((construction, condition, with_spaces_shown(prompt.text), with_spaces_shown(answer)))
    columns = ["construction", "condition", "prompt", "answer"]
    yield Table("examples", f"The first pair of each construction. {SPACES}", pd.DataFrame(rows, columns=columns))


def _sites(design: Design) -> Iterator[Part]:
    yield Heading("Sites")
    sites = [str(site) for site in design.sites]
    if sites:
        together = ", together" if len(sites) > 1 else ""
        yield f"The confirmation patches {listed(sites, len(sites))}{together}."
    else:
        within = "" if design.subspace else ", and any subspace of them,"
        yield (
            f"No site is named here. The sites{within} will be given to `confirm`, after any search of the development "
            "families, and frozen before any other family is scored."
        )
    yield (
        "A site is a region's last token at a zero-based block: its output or, after a point, its attention, its MLP "
        "or one head. Each prompt receives the other's unpatched state there."
    )
    if design.subspace:
        yield (
            f"Only a subspace is patched. {subspaces.method(attributes(design.subspace))} It is fitted on the "
            f"{'training' if design.side('train') else 'development'} families, and saved and hashed before any "
            "confirmation family is scored."
        )


def _gate(design: Design) -> Iterator[Part]:
    study = design.study
    yield Heading("Gate")
    yield (
        f"In each construction, at least {100 * study.gate.fraction:g}% of the development prompts must prefer their "
        "own answer. Ties fail. If no model passes, that is the result, and no confirmation family is scored."
    )


def _controls(design: Design) -> Iterator[Part]:
    study = design.study
    yield Heading("Controls")
    random = "a seeded random direction, matched to the L2 norm of the change to the donor's state"
    yield (
        f"The identity patch, which must move no score by more than {study.tolerances.identity:g} nats, and "
        f"{subspaces.CONTROLS if design.subspace else random}."
    )


def _analysis(design: Design) -> Iterator[Part]:
    yield Heading("Analysis")
    weights = design.weights().to_dataset(name="contrast_weight")
    yield (
        f"The effect is the change in {design.outcome.formula}, averaged over a family's pairs "
        "and both directions, so a positive one is toward the donor. It is reported for each kind of patch, and for "
        f"the cross patch less the random one. {Rule.of(design.interval_attrs).in_words()} The contrasts are "
        f"{'; '.join(with_weights(weights, name) for name in weights['contrast'].values)}."
    )
