"""What a study of minimal pairs will do, in words, for its preregistration."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import pandas as pd

from patchstudy.analysis import stamps, subspaces
from patchstudy.analysis.pairs import ablations, words
from patchstudy.analysis.pairs.circuits.sections import GRAPH, NECESSITY, NOT_MIBS, OF_THE_INPUT, RANDOM
from patchstudy.analysis.wording.parts import Heading, Part, Table
from patchstudy.analysis.wording.phrases import SPACES, listed, of_unknown_origin, with_spaces_shown, with_weights

from ..datasets import shape_attrs
from ..design import Design, regions_of
from ..intervention import Intervention, Largest
from ..stages import is_about_behaviour
from ..table.rows import ONE_ANSWER


def plan(design: Design, _blocks: Mapping[str, int]) -> Iterator[Part]:
    """The preregistration's sections, in order."""
    yield from _materials(design)
    yield from _sites(design)
    yield from _gate(design)
    if not is_about_behaviour(design):
        yield from _controls(design)
    yield from _analysis(design)


def _materials(design: Design) -> Iterator[Part]:
    yield Heading("Materials")
    summary = (
        f"{len(design.pairs)} minimal pairs in {design.count(design.pairs)} families, with the regions "
        f"{', '.join(regions_of(design.pairs))}. {words.SCORING}"
    )
    if design.shipped:
        summary += " The pairs are model-written, and people have not validated them."
    yield summary
    rows = []
    for construction in design.constructions:
        first = next(pair for pair in design.pairs if pair.construction == construction)
        for condition, prompt in first.prompts.items():
            answer = str(first.answers.get(condition) or first.answers[ONE_ANSWER])
            rows.append((construction, condition, with_spaces_shown(prompt.text), with_spaces_shown(answer)))
        if "source" not in first.prompts:
            rows.append((construction, "rival answer", "", with_spaces_shown(str(first.answers["source"]))))
    columns = ["construction", "condition", "prompt", "answer"]
    yield Table("examples", f"The first pair of each construction. {SPACES}", pd.DataFrame(rows, columns=columns))


def _sites(design: Design) -> Iterator[Part]:
    yield Heading("Sites")
    if is_about_behaviour(design):
        yield "Nothing is patched: the confirmation scores the prompts as they are."
        return
    for name, test in design.tests.items():
        yield from _test(design, name, test)
    if len(design.tests) > 1:
        yield "All the tests are frozen together, and scored in one look at the confirmation families."
    sites = [site for test in design.tests.values() for site in test.written]
    if any(not test.circuit for test in design.tests.values()):
        yield words.what_a_site_is(sites)
    yield f"Patches go {words.directions(shape_attrs(design))}."


def _test(design: Design, name: str, test: Intervention) -> Iterator[Part]:
    """Where one test patches, with which edit, and on what that is fitted."""
    subject = f"The test “{name}”" if name else "The confirmation"
    if test.circuit:
        which = test.attrs["circuit"]
        if isinstance(test.circuit, Largest):
            which += ", which are scored on the development families, and saved and hashed first"
        origin = "" if isinstance(test.circuit, Largest) else f" {of_unknown_origin(which)}"
        yield f"{subject} runs {which}.{origin} {GRAPH} {NOT_MIBS} {NECESSITY}"
        return
    if test.sites:
        together = ", together" if len(test.sites) > 1 else ""
        opening = f"{subject} patches {listed(test.written, len(test.written))}{together}."
    else:
        opening = (
            "No site is named here. The sites will be given to `confirm`, after any search of the development "
            "families, and frozen before any other family is scored. What follows holds unless it is "
            "also given a subspace, an edit, receivers, a circuit or a single direction that the study file leaves "
            "open, which its result would disclose."
        )
    yield f"{opening} The edit is {stamps.edit_in_words(test.edit, test.doses)}: {words.edit(test.attrs)}."
    if test.is_share_of_margin:
        yield ablations.SHARE_REMOVED
    if test.to:
        yield words.path(test.attrs["to"])
    if test.subspace:
        yield f"Only a subspace is patched. {subspaces.method(test.attrs)}"
    if test.needs_a_fit:
        fitted = listed([what for what, has in (("subspace", test.fitted_subspace), ("mean", test.needs_means)) if has])
        yield (
            f"Its {fitted} will be fitted on the {'training' if design.side('train') else 'development'} families, "
            "and saved and hashed before any confirmation family is scored."
        )


def _gate(design: Design) -> Iterator[Part]:
    study = design.study
    yield Heading("Gate")
    yield (
        f"In each construction, at least {100 * study.gate.fraction:g}% of the development "
        f"{words.gated(design.outcome, shape_attrs(design))} must {design.outcome.task.succeed}. Ties fail. "
        "If no model passes, that is the result, and no confirmation family is scored."
    )


def _controls(design: Design) -> Iterator[Part]:
    study = design.study
    yield Heading("Controls")
    if any(test.circuit or test.to for test in design.tests.values()):
        yield "With no edges the model's graph must give the donor's scores, and with all, the recipient's."
    if any(not test.circuit for test in design.tests.values()):
        yield f"The identity patch must move no score by more than {study.tolerances.identity:g} nats."
    for name, test in design.tests.items():
        subject = f"“{name}”" if name else "The test"
        controls = f"{RANDOM}. {OF_THE_INPUT}" if test.circuit else f"{words.controls(test.attrs)}."
        yield f"{subject} also has {controls}"


def _analysis(design: Design) -> Iterator[Part]:
    yield Heading("Analysis")
    weights = design.weights().to_dataset(name="contrast_weight")
    if not is_about_behaviour(design) and any(not test.circuit for test in design.tests.values()):
        yield (
            f"{words.effect(design.outcome, shape_attrs(design))} It is reported for each kind of patch, and for the "
            "cross patch less the random one."
        )
    if any(hypothesis.estimate == "baseline" for hypothesis in design.study.hypotheses.values()):
        yield f"The baseline is the {design.outcome.task.margin}."
    yield (
        f"{design.interval_rule.in_words()} The contrasts are "
        f"{'; '.join(with_weights(weights, name) for name in weights['contrast'].values)}."
    )
