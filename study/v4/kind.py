"""V4 as the record sees it: its files, its stages, and what `check` and `audit` need."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import xarray as xr

from patchstudy.analysis.cells import disagreements
from patchstudy.analysis.deviations import Deviation, note, warning
from patchstudy.analysis.formats import TODAY
from patchstudy.analysis.spec.sites import BLOCK_PATTERNS, Sweep
from patchstudy.analysis.stats import hypotheses
from patchstudy.analysis.stats.intervals import Rule
from patchstudy.analysis.v4.contrasts import contrasts
from patchstudy.analysis.v4.gate import bias_warnings, one_sided_warnings
from patchstudy.analysis.v4.protocol import KINDS, REVERSALS
from patchstudy.analysis.wording.parts import Heading, Notice, Part
from patchstudy.analysis.wording.phrases import amount, listed

from ..errors import Refusal
from ..inputs import keys
from ..inputs.flags import refuse_for_pairs_only
from ..inputs.tokens import Encoder
from ..measure import sites
from ..measure.cells import Cells
from ..measure.controls import kinds_in_a_map
from ..measure.fits import folds
from ..measure.fits.fitting import Fitting, Groups
from ..measure.fits.states import Oriented
from ..record.folder.source import digest
from ..record.kind import Gated, Kind, Row, Stage
from ..record.stages import fits
from . import measure, prompts
from .design import Design, Family
from .plan import plan

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint


def _map(design: Design, asked: Sweep) -> Stage[Design]:
    """The stage for `map`, given its flags."""
    if asked.component in ("pattern", BLOCK_PATTERNS):
        raise Refusal("--component pattern is for a study of minimal pairs. Choose another.")
    refuse_for_pairs_only(tokens=asked.tokens, window=asked.window > 1, screen=asked.screen)
    study, controls, component = design.study, asked.controls, asked.component
    regions = list(dict.fromkeys(asked.regions)) or study.regions_after_gap
    kinds = kinds_in_a_map(KINDS, controls, bool(design.subspace))
    if unknown := [region for region in regions if region not in study.regions]:
        raise Refusal(f"{', '.join(unknown)}: not a region of every sentence. Choose from: {', '.join(study.regions)}.")
    if controls and not set(regions) <= set(study.regions_after_gap):
        raise Refusal(f"--controls needs regions after the gap. Choose from: {', '.join(study.regions_after_gap)}.")

    def check(design: Design, checkpoint: Checkpoint) -> None:
        sites.sweep(component, checkpoint)
        prompts.build(design, design.development, checkpoint, regions)

    stage: Stage[Design] = Stage(
        "map",
        partial(measure.patch_map, regions=regions, kinds=kinds, component=component),
        "exploratory",
        [note("`map` searches over sites in the development families, which the protocol does not allow")],
        request={"regions": regions, "kinds": kinds} | ({} if component == "residual" else {"component": component}),
        check=check,
    )
    return _after_a_fit(design, stage, regions, partial(sites.one_by_one, regions, component))


def _confirmation(design: Design) -> Stage[Design]:
    if design.subspace:
        raise Refusal("This study's confirmation patches the whole state. Give --subspace to `explore` or `map`.")
    return Stage("confirmation", measure.confirmation, "confirmatory", check=_require_a_test, analyse=measure.analysed)


def _require_a_test(design: Design, checkpoint: Checkpoint) -> None:
    """Refuse a site at which a swap cannot move the answer, or simply gives the donor's."""
    site = measure.site_in(design, checkpoint)
    remedy = "No confirmation family was scored. Amend the study, with an earlier block."
    if site.place.layer >= checkpoint.last_mixing_block and site.region != "end":
        raise Refusal(
            f"{site} is idle: a swap there cannot move the answer, since no later block carries it to the last token. "
            f"{remedy}"
        )
    if site.place.layer == checkpoint.blocks - 1 and design.rules.refuses_foregone_tests:
        raise Refusal(f"This test cannot fail: a swap at {site} simply gives the donor's answer. {remedy}")


def _exploration(design: Design) -> Stage[Design]:
    stage: Stage[Design] = Stage(
        "exploration", measure.exploration, "exploratory", [_EXPLORE], analyse=measure.analysed
    )
    return _after_a_fit(design, stage, (), lambda model: [[measure.site_in(design, model)]])


def _after_a_fit(
    design: Design, stage: Stage[Design], regions: Sequence[str], groups: Callable[[Checkpoint], Groups]
) -> Stage[Design]:
    """The stage, preceded by any fit of the clean-minus-gap direction on halves of the development families."""
    if not (subspace := design.subspace):
        return stage
    halves = folds.two_folds(_families(design, "development"), {})

    def fitting(design: Design, model: Checkpoint) -> tuple[Fitting, list[Oriented]]:
        families = prompts.build(design, design.development, model, regions)
        return Fitting(subspace, halves, groups(model)), measure.pairs_to_fit(Cells.join(families))

    request = (stage.request or {}) | {"subspace": subspace.request}
    return replace(stage, request=request, fits={"subspace": fits.stage("subspace", request, halves, fitting)})


def _show(design: Design) -> Iterator[Part]:
    """The materials, for `check`."""
    yield from (Heading("Demonstrations"), design.demonstrations, Heading("Families"))
    for split in ("development", "confirmation"):
        yield from (f"{split}: {', '.join(family.values())}" for family in design.side(split))
    yield from (Notice(deviation.text) for deviation in _deviations(design))


def _align(design: Design, checkpoint: Checkpoint) -> Iterator[Part]:
    """Refuse what the tokenizer cannot serve, and show one item of each construction as tokens."""
    families = prompts.build(design, design.families, checkpoint)
    site, encoder = design.study.site, Encoder(checkpoint)
    yield f"| separates tokens, [[gap]] is removed, <<site>> is patched after block {site.block(checkpoint.blocks)}\n"
    first_question = next(iter(design.study.questions))
    for item in families[0].where("question", first_question).where("reversal", 0).values:
        pieces = encoder.pieces(item.pair.prompts["clean"].tokens)
        for index in item.pair.gap:
            pieces[index] = f"[[{pieces[index]}]]"
        at = item.pair.sites[site.region]
        pieces[at] = f"<<{pieces[at]}>>"
        shown = pieces if design.chat else pieces[item.stem :]  # the demonstrations were shown above
        prompt = "|".join(shown).lstrip("\n|")
        candidates = " or ".join(repr("|".join(encoder.pieces(each.tokens))) for each in item.candidates)
        yield f"{prompt}  →  {candidates}\n"
    yield f"All {len(families)} families align."


def _families(design: Design, split: str) -> dict[str, list[str]]:
    """One side's families, each with two keys by which it is known again.

    The first is its event with its participants, in either order. The second is its words, in case the event is only
    a label.
    """
    fields = design.study.fields

    def keys_of(family: Family) -> list[str]:
        people = sorted(family[column].casefold() for column in ("participant_a", "participant_b"))
        words = sorted(family[column].casefold() for column in fields)
        return [digest(content)[:16] for content in ([family["event"].casefold(), people], words)]

    return {family["event"]: keys_of(family) for family in design.side(split)}


@lru_cache(maxsize=8)  # the rules of evidence ask for them many times
def _prompts(design: Design) -> dict[str, list[str]]:
    """Each family, with the keys of its prompts, clean and gapped."""
    study = design.study
    found: dict[str, list[str]] = {}
    cells = itertools.product(design.families, study.constructions, study.questions, REVERSALS)
    for family, construction, question, reversal in cells:
        wording = prompts.word(design, family, construction, question, reversal)
        found.setdefault(family["event"], []).extend(map(keys.of_prompts, (wording.text, wording.gapped)))
    return found


def _site(design: Design, blocks: int | None) -> list[object]:
    site = design.study.site
    return [site.region, site.block(blocks) if blocks else site.layer]


def _deviations(design: Design) -> list[Deviation]:
    chat = [note("Each prompt is inside the tokenizer's chat template")] if design.chat else []
    return [*chat, *map(warning, one_sided_warnings(design.study.answer_sign()))]


def _audit(design: Design, name: str, dataset: xr.Dataset) -> list[str]:
    """Name whatever in this result is not the frozen study's: its families, signs, weights or gate."""
    if name.startswith("subspace"):
        return []
    dataset, problems = dataset.reset_coords(), []
    expected = _families(design, "confirmation" if name == "confirmation" else "development")
    if wrong := {*expected} ^ {*dataset["family"].values}:
        problems.append(f"missing or unknown cells, in the families {', '.join(sorted(wrong))}")
    frozen = xr.Dataset({"answer_sign": design.study.answer_sign()})
    if name != "development":
        frozen["contrast_weight"] = design.study.weights()
        if Rule.of(dataset.attrs) != design.interval_rule:
            problems.append("its intervals are not of the kind that was frozen")
    if dataset["answer_sign"].attrs["gate_fraction"] != design.study.gate.fraction:
        problems.append("the gate's fraction is not the frozen study's")
    return problems + disagreements(dataset, frozen, "the frozen study")


def _reading_today(design: Design, stored: xr.Dataset) -> Iterator[Deviation]:
    """For an older run of a study with a name of its own: today's wider intervals, and any verdict that they change."""
    rule = replace(design, rules=TODAY).interval_rule
    if rule == design.interval_rule or stored.attrs["result"] != "patching":
        return
    today = stored.assign_attrs(rule.attrs)
    cross = contrasts(today).sel(estimate="cross")
    amounts = [f"{name} {amount(cross.sel(contrast=name))}" for name in cross["contrast"].values]
    opening = "this run keeps the intervals that it was frozen with, which are too narrow. By today's rules"
    yield warning(f"{opening} the {stored.attrs['title'].lower()} has {listed(amounts, 6)}")
    if hypotheses.read(stored):
        for change in hypotheses.changed(stored, hypotheses.verdicts(today)):
            yield warning(f"{opening} {change}")


_EXPLORE = note("`explore` patches the development families, which the protocol does not allow")
V4 = Kind(
    name="v4",
    shipped=Path(__file__).parent,
    materials=("families.csv", "demonstrations.txt"),
    parse=Design.parse,
    align=_align,
    first=Stage("development", measure.development, "gate"),
    gated=Gated(
        families=_families,
        site=_site,
        families_with=lambda design, _: len(design.side("confirmation")),
        plan=plan,
        keep_sides=Design.keep_sides,
        warnings=bias_warnings,
        confirmation=_confirmation,
        exploration=_exploration,
        map=_map,
        with_flags=Design.with_flags,
        rows=lambda design: {keys.digest(family): Row(family["event"]) for family in design.families},
        is_studentised=lambda design: design.interval_rule.is_studentised,
    ),
    prompts=_prompts,
    recipients=lambda design, stage, _: {} if stage in ("development", "subspace") else _prompts(design),
    optional=("chat",),
    marker="constructions",
    show=_show,
    deviations=_deviations,
    audit=_audit,
    reading_today=_reading_today,
    laptop="  make rehearse  (patchstudy dev-gate --model rehearsal)\n"
    "  make demo      (patchstudy dev-gate --model HuggingFaceTB/SmolLM2-135M)",
)
