"""What a study of minimal pairs will do, in words, for its preregistration."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import pandas as pd

from patchstudy.analysis import subspaces
from patchstudy.analysis.pairs import words
from patchstudy.analysis.pairs.circuits.sections import GRAPH, NOT_MIBS, OF_THE_INPUT, RANDOM
from patchstudy.analysis.pairs.circuits.shared import NECESSITY, what_m_is
from patchstudy.analysis.pairs.circuits.unit_sections import how_sets_run, random_sets
from patchstudy.analysis.pairs.reads import sections as read_sections
from patchstudy.analysis.pairs.shown import ablations
from patchstudy.analysis.spec.edits import Whole
from patchstudy.analysis.spec.outcomes import Outcome
from patchstudy.analysis.spec.tests import Circuit, Patch, Read
from patchstudy.analysis.spec.units import EDGES
from patchstudy.analysis.wording.parts import Heading, Part, Table
from patchstudy.analysis.wording.phrases import SPACES, listed, of_unknown_origin, with_spaces_shown, with_weights

from ..datasets import shape_attrs
from ..design import Design, regions_of
from ..table.rows import ONE_ANSWER


def plan(design: Design, _blocks: Mapping[str, int]) -> Iterator[Part]:
    """The preregistration's sections, in order."""
    yield from _materials(design)
    yield from _sites(design)
    yield from _gate(design)
    if not design.is_about_behaviour and len(design.reads) < len(design.tests):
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
        if "source" not in first.prompts and "source" in first.answers:
            rows.append((construction, "rival answer", "", with_spaces_shown(str(first.answers["source"]))))
    columns = ["construction", "condition", "prompt", "answer"]
    yield Table("examples", f"The first pair of each construction. {SPACES}", pd.DataFrame(rows, columns=columns))


def _sites(design: Design) -> Iterator[Part]:
    yield Heading("Sites")
    if design.is_about_behaviour:
        yield "Nothing is patched: the confirmation scores the prompts as they are."
        return
    for name, test in design.tests.items():
        subject = f"The test “{name}”" if name else "The confirmation"
        match test:
            case Patch():
                yield from _patch(design, subject, test)
            case Read():
                method = read_sections.method(test, design.takes_means_by_token(test.setting))
                where = listed(test.sites, len(test.sites)) or "sites that will be given to `confirm`"
                yield f"{subject} reads the {test.what} at {where}. {method} That is its cross estimate."
            case Circuit():
                yield _circuit(subject, test)
    if len(design.tests) > 1:
        yield "All the tests are frozen together, and scored in one look at the confirmation families."
    if at_sites := [*design.patches.values(), *(test.setting for test in design.reads.values())]:
        yield words.what_a_site_is(
            [site for patch in at_sites for each in (patch, *patch.given) for site in each.sites]
        )
    if design.reads:
        yield f"Reads are of the {' and the '.join(design.recipients)} prompts."
    if len(design.reads) < len(design.tests):
        yield f"Patches go {words.directions(shape_attrs(design))}."


def _circuit(subject: str, circuit: Circuit) -> str:
    """Which circuit a test runs, and how."""
    if not circuit.is_found:
        which = f"{circuit}. {of_unknown_origin(str(circuit) if circuit.file else 'that set')}"
    else:
        which = f"{circuit}, which are scored on the development families, and saved and hashed first."
    if circuit.of != EDGES:
        how = how_sets_run(circuit.of, circuit.region, str(circuit.edit))
        named = [f"They are {', '.join(circuit.units)}."] if circuit.units else []
        return " ".join([f"{subject} runs {which}", *named, how, *what_m_is(circuit.outcome), NECESSITY])
    return " ".join([f"{subject} runs {which}", GRAPH, *what_m_is(circuit.outcome), NOT_MIBS, NECESSITY])


def _patch(design: Design, subject: str, test: Patch) -> Iterator[Part]:
    """Where one test patches, with which edit, and on what that is fitted."""
    if test.sites:
        together = ", together" if len(test.named_sites) > 1 else ""
        opening = f"{subject} patches {listed(test.sites, len(test.sites))}{together}."
    else:
        opening = (
            "No site is named here. The sites will be given to `confirm`, after any search of the development "
            "families, and frozen before any other family is scored. What follows holds unless it is "
            "also given a subspace, an edit, an outcome, receivers, a circuit or a single direction that the study "
            "file leaves open, which its result would disclose."
        )
    yield f"{opening} The edit is {words.edit(test, design.takes_means_by_token(test))}."
    yield from words.given(test, design.takes_means_by_token(test))
    if design.share_of(test) is Whole.MARGIN and design.has_a_share(test):
        yield ablations.SHARE_REMOVED
    if test.generate:
        yield f"The greedy continuation of {test.generate} tokens is kept to look at, and is not judged."
    if test.to:
        yield words.path(test.path)
    if test.subspace:
        yield f"Only a subspace is patched. {subspaces.method(test)}"
    if test.needs_a_fit:
        fitted = " and ".join(filter(None, ["subspace" if test.fitted_subspace else "", words.fitted(test)]))
        yield (
            f"Its {fitted} will be fitted on the {'training' if design.side('train') else 'development'} families, "
            "and saved and hashed before any confirmation family is scored."
        )


def _gate(design: Design) -> Iterator[Part]:
    study = design.study
    yield Heading("Gate")
    yield (
        f"In each construction, at least {100 * study.gate.fraction:g}% of the development "
        f"{words.gated(design.task, shape_attrs(design))} must {design.task.succeed}. Ties fail. "
        "If no model passes, that is the result, and no confirmation family is scored."
    )


def _controls(design: Design) -> Iterator[Part]:
    study = design.study
    yield Heading("Controls")
    has_edges = any(isinstance(test, Circuit) and test.of == EDGES for test in design.tests.values())
    if has_edges or any(patch.to for patch in design.patches.values()):
        yield "With no edges the model's graph must give the donor's scores, and with all, the recipient's."
    if design.patches:
        yield f"The identity patch must move no score by more than {study.tolerances.identity:g} nats."
    for name, test in design.tests.items():
        if isinstance(test, Read):
            continue
        subject = f"“{name}”" if name else "The test"
        if isinstance(test, Circuit):
            controls = f"{RANDOM}. {OF_THE_INPUT}" if test.of == EDGES else f"{random_sets(test.of)}."
        else:
            controls = f"{words.controls(test)}."
        yield f"{subject} also has {controls}"


def _analysis(design: Design) -> Iterator[Part]:
    yield Heading("Analysis")
    weights = design.weights().to_dataset(name="contrast_weight")
    if not design.is_about_behaviour and design.patches:
        names_by_outcome: dict[Outcome, list[str]] = {}
        for name, patch in design.patches.items():
            names_by_outcome.setdefault(design.task.outcome(patch.outcome), []).append(f"“{name}”")
        for outcome, names in names_by_outcome.items():
            which = f"In {listed(names, len(names))}: " if len(names_by_outcome) > 1 else ""
            effect = words.effect(outcome, design.task, shape_attrs(design))
            yield f"{which}{effect} It is reported for each kind of patch, and for the cross patch less the random one."
            if not outcome.has_a_sign and len(design.directions) > 1:
                yield "Each direction is also reported. With opposite signs, their mean is never equivalent to zero."
    for name, hypothesis in design.study.hypotheses.items():
        if hypothesis.condition != "both":
            yield f"The hypothesis “{name}” is judged on the {hypothesis.condition} prompts alone, and not on both."
    if any(hypothesis.estimate == "baseline" for hypothesis in design.study.hypotheses.values()):
        yield f"The baseline is the {design.task.margin}."
    yield (
        f"{design.interval_rule.in_words()} The contrasts are "
        f"{'; '.join(with_weights(weights, name) for name in weights['contrast'].values)}."
    )
