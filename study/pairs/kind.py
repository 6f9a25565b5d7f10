"""Minimal pairs as the record sees them: the files, the stages, and what `check` and `audit` need."""

from __future__ import annotations

import csv
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import xarray as xr

from patchstudy.analysis import stamps
from patchstudy.analysis.cells import disagreements
from patchstudy.analysis.deviations import Deviation
from patchstudy.analysis.pairs.effects import KINDS
from patchstudy.analysis.pairs.families import units_of
from patchstudy.analysis.wording.parts import Heading, Notice, Part
from patchstudy.analysis.wording.phrases import SPACES, listed, with_spaces_shown

from ..errors import Refusal
from ..inputs.files import MAX_LARGE_BYTES, TextFile
from ..inputs.split import SIDES
from ..inputs.tables import column_name
from ..inputs.tokens import pieces
from ..measure import sites
from ..measure.fitting import Groups, attributes
from ..record.kind import Gated, Kind, Stage
from ..record.stages import fits
from . import datasets, deviations, foregone, measure, prompts, subspace, today
from .design import SHIPPED, TABLE, Design, regions_of
from .plan import plan
from .table import causalgym
from .table.answers import IS_A_LIST
from .table.rows import COLUMNS, Pair
from .table.units import sentence_keys

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_MOST_SHOWN = 12


def _read(path: Path) -> TextFile:
    return causalgym.read(path) if path.is_dir() else TextFile.read(path, MAX_LARGE_BYTES)


def _implied(files: dict[str, TextFile]) -> dict[str, Any]:
    """CausalGym's own code joins spans and labels as they are. A run keeps only their CSV, so the rule is a choice."""
    return {"text": "exact"} if isinstance(files[TABLE], causalgym.Table) else {}


def table_of(rows: Any) -> TextFile:
    """A notebook's DataFrame, or list of dicts. Without families, each pair is its own."""
    try:
        frame = pd.DataFrame(rows, dtype=object)  # or else the answer 2 would become 2.0 beside 2.5
    except (TypeError, ValueError):
        raise Refusal("pairs= takes a table's path, a DataFrame, or a list with a dict for each pair.") from None
    names = [column_name(str(name)) for name in frame.columns]
    for name, (_, cells) in zip(names, frame.items(), strict=True):
        if name in COLUMNS and any(map(pd.api.types.is_list_like, cells)):
            raise Refusal(f"A pair's {name} {IS_A_LIST}.")
    if "family" not in names:
        frame = frame.assign(family=range(len(frame)))
    return TextFile(Path("pairs"), frame.to_csv(index=False, quoting=csv.QUOTE_ALL).encode())


def _at_sites(design: Design, title: str, split: str, evidence: Any, disclosed: list[Deviation]) -> Stage[Design]:
    if not design.sites:
        raise Refusal(
            "No site is named. Add --site REGION@BLOCK, as in --site end@3, or list `sites` in the study file. "
            "`patchstudy map` shows where a patch moves the answer."
        )
    pairs, request = subspace.scored(design, split), {"sites": [*map(str, design.sites)]}
    _require_regions([site.region for site in design.sites], pairs)

    def check(design: Design, checkpoint: Checkpoint) -> None:
        for site in design.sites:
            site.require_in(checkpoint)
        items = prompts.build(design, pairs, checkpoint, design.sites)
        if evidence == "confirmatory":
            foregone.require_a_test(design, items, checkpoint.blocks)

    patching = partial(measure.at_sites, title=title, split=split)
    stage: Stage[Design] = Stage(title.lower(), patching, evidence, disclosed, request, check, analyse=measure.analysed)
    return _after_a_fit(design, stage, split, lambda _: [design.sites])


def _after_a_fit(
    design: Design, stage: Stage[Design], split: str, groups: Callable[[Checkpoint], Groups]
) -> Stage[Design]:
    if not design.subspace:
        return stage
    folds = subspace.folds(design, split)
    return fits.before(
        stage, design.subspace, folds, lambda design, model: subspace.fitting(design, model, folds, groups(model))
    )


def _confirmation(design: Design) -> Stage[Design]:
    pairs = design.side("confirmation")
    if design.count(pairs) < 2:
        shared = " Families that share a pair count as one." if len(design.families(pairs)) > 1 else ""
        raise Refusal(
            f"A confirmation needs two confirmation families or more, for its interval.{shared} Add families."
        )
    return _at_sites(design, "Confirmation", "confirmation", "confirmatory", [])


def _exploration(design: Design) -> Stage[Design]:
    return _at_sites(design, "Exploration", "development", "exploratory", [])


def patch(design: Design) -> Stage[Design]:
    """Every pair of the table, for a notebook."""
    return _at_sites(design, "Patch", "all", "exploratory", [*deviations.choices(design), *deviations.copies(design)])


def about_to_use_up(design: Design, is_a_file: bool) -> list[str]:
    """A warning for `patch`. A file's default split counts as its marks, since a run on that file would use it."""
    marked = [*dict.fromkeys(pair.family for pair in design.side("confirmation") if pair.split or is_a_file)]
    if not marked:
        return []
    return [
        f"Warning: this uses up {len(marked)} families that the table holds back for confirmation ({listed(marked)}). "
        "A later confirmation of them on this model will be exploratory. To keep them, interrupt now, and pass only "
        "the development pairs, or use `explore`."
    ]


def _map(design: Design, regions: Sequence[str], controls: bool, component: str) -> Stage[Design]:
    pairs, kinds = design.side("development"), KINDS if controls else ["cross", *["random"] * bool(design.subspace)]
    regions = list(dict.fromkeys(region.lower() for region in regions)) or regions_of(pairs)
    _require_regions(regions, pairs)
    stage: Stage[Design] = Stage(
        "map",
        partial(measure.patch_map, regions=regions, kinds=kinds, component=component),
        "exploratory",
        request={"regions": regions, "kinds": kinds, "component": component},
        check=lambda _, checkpoint: sites.require_component(component, checkpoint),
    )
    return _after_a_fit(design, stage, "development", partial(sites.one_by_one, regions, component))


def _site(design: Design, _: int | None) -> list[object]:
    return [*map(str, design.sites), *([fits.request(design.subspace)] if design.sites and design.subspace else [])]


def _require_regions(regions: Sequence[str], pairs: list[Pair]) -> None:
    known = regions_of(pairs)
    if (unknown := [name for name in regions if name not in known]) and not any(pair.fault for pair in pairs):
        raise Refusal(f"{', '.join(unknown)}: not a region of these pairs. Choose from: {', '.join(known)}.")


def _show(design: Design) -> Iterator[Part]:
    yield Heading("Pairs")
    for side in ("train", *SIDES):
        if families := list(dict.fromkeys(pair.family for pair in design.side(side))):
            names = ", ".join(families[:_MOST_SHOWN]) + ", …" * (len(families) > _MOST_SHOWN)
            yield f"{side}: {len(design.side(side))} pairs in {design.count(design.side(side))} families: {names}"
    yield f"Constructions: {', '.join(design.constructions)}. Regions: {', '.join(regions_of(design.pairs))}."
    yield from (Notice(deviation.text) for deviation in deviations.of(design))


def _align(design: Design, checkpoint: Checkpoint) -> Iterator[Part]:
    items = prompts.build(design, design.pairs, checkpoint)
    if not design.side("development"):
        raise Refusal("No family is on the development side, so there is nothing to gate. Add families.")
    yield f"| parts tokens, and {{name:token}} is a region's site. {SPACES}\n"
    firsts: dict[str, prompts.Item] = {}
    for item in items:
        firsts.setdefault(item.pair.construction, item)
    for item in [*firsts.values()][:_MOST_SHOWN]:
        yield from (_as_tokens(item, condition, checkpoint) for condition in item.tokens)
        yield ""
    yield from (Notice(f"{each.text}.") for each in prompts.disclosures(items, checkpoint.source.location))
    if nested := [item.pair.name for item in items if _one_answer_begins_the_other(item)]:
        yield Notice(
            f"In {len(nested)} pairs one answer begins the other, and so always wins. The first is {nested[0]}."
        )
    try:
        stage = _confirmation(design) if design.sites else None
        for each in filter(None, (stage, stage and stage.fit)):
            each.check(design, checkpoint)
    except Refusal as refusal:
        yield Notice(f"As the study stands, `confirm` would refuse: {refusal}")
    yield f"All {len(items)} pairs align."


def _as_tokens(item: prompts.Item, condition: str, checkpoint: Checkpoint) -> str:
    """One prompt and its own answer, as the model reads them."""

    def spelled(tokens: Sequence[int]) -> list[str]:
        return [with_spaces_shown(piece) for piece in pieces(checkpoint.tokenizer, tokens)]

    tokens = item.tokens[condition]
    prompt = spelled(tokens.prompt.tokens)
    for region in item.pair.regions:
        prompt[tokens.sites[region]] = f"{{{region}:{prompt[tokens.sites[region]]}}}"
    [answer] = (each.tokens for each in tokens.candidates if each.name == condition)
    return f"{'|'.join(prompt)}  →  {'|'.join(spelled(tokens.prompt.tokens[-1:] + answer)[1:])}"


def _one_answer_begins_the_other(item: prompts.Item) -> bool:
    one, other = (each.tokens for each in item.tokens["base"].candidates)
    return one[: len(other)] == other[: len(one)]


def _audit(design: Design, name: str, dataset: xr.Dataset) -> list[str]:
    if name.startswith("subspace"):
        return []
    pairs, problems = design.side("confirmation" if name == "confirmation" else "development"), []
    if "region" in dataset.dims:
        pairs = [pair for pair in pairs if {*regions_of([pair])} & {*dataset["region"].values}]
    frozen = datasets.texts(pairs).reset_coords()
    if name != "development":
        frozen["contrast_weight"] = design.weights()
        if units_of(dataset).tolist() != [design.units[family] for family in dataset["family"].values]:
            problems.append("its families do not count as they do in the frozen study")
        if dataset.attrs.get("interval") != design.interval_attrs.get("interval"):
            problems.append("its intervals are not of the kind that was frozen")
    if name == "confirmation" and dataset["site"].values.tolist() != [*map(str, design.sites)]:
        problems.append("its sites are not those that were frozen")
    if name == "confirmation" and stamps.subspace(dataset.attrs) != stamps.subspace(attributes(design.subspace)):
        problems.append("its subspace is not the one that was frozen")
    if dataset.attrs["gate_fraction"] != design.study.gate.fraction:
        problems.append("the gate's fraction is not the frozen study's")
    return problems + disagreements(dataset.reset_coords(), frozen, "the frozen study")


PAIRS = Kind(
    name="pairs",
    shipped=SHIPPED,
    materials=(TABLE,),
    parse=Design.parse,
    align=_align,
    first=Stage("development", measure.development, "gate"),
    optional=("chat", "construction", "text"),
    read=_read,
    implied=_implied,
    gated=Gated(
        families=lambda design, side: design.families(design.side(side)),
        site=_site,
        families_with=Design.families_with,
        plan=plan,
        keep_sides=Design.keep_sides,
        warnings=lambda _: [],
        confirmation=_confirmation,
        exploration=_exploration,
        map=_map,
        within=Design.within,
        at_sites=Design.at_sites,
        unplanned=deviations.unplanned,
        is_studentised=lambda design: "interval" in design.interval_attrs,
        reading_today=today.reading,
    ),
    sentences=lambda design: sentence_keys(design.side("confirmation")),
    marker="sites",
    show=_show,
    is_protocol=False,
    deviations=deviations.of,
    audit=_audit,
    laptop="  --model openai-community/gpt2\n  --model HuggingFaceTB/SmolLM2-135M",
)
