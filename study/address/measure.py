"""ADDRESS-BUILD-1's measurement: native answers, the splice floor, the arms, and then the readers.

The site is the input of block L, which is the output of block L − 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from patchstudy.analysis.address import readers
from patchstudy.analysis.address.summary import ARMS, PROMPT, SPLICES, summarise
from patchstudy.analysis.cells import labelled
from patchstudy.traces.job.edits import Edit, Swap
from patchstudy.traces.job.prompts import Span
from patchstudy.traces.job.queries import Query
from patchstudy.traces.job.reads import Capture, Distribution, Probe
from patchstudy.traces.job.scores import Score, Summary
from patchstudy.traces.job.sites import Site

from ..errors import Refusal, refuse_any
from ..measure.cells import Cells
from ..measure.scorer import Scorer
from . import prompts
from .design import MIN_ENTITIES, Design
from .prompts import Fact

PER_JOB = 72  # prompts: enough rows to keep a matrix product busy, few enough to save often


class Splice(NamedTuple):
    donor: Fact
    recipient_at: tuple[int, ...]  # indices into each prompt
    donor_at: tuple[int, ...]


def address(design: Design, scorer: Scorer) -> xr.Dataset:
    """Run the whole study, and give its result."""
    study = design.study
    facts = prompts.build(design, scorer.checkpoint)
    dataset, kept = _native(facts, scorer)
    donors = prompts.choose_donors(kept, study.recipients, study.seed)
    _require_enough(dataset, len(donors), study.recipients)
    dataset["splice_floor"] = _floor(facts, scorer)
    dataset = dataset.assign(_arms(donors, scorer))
    if design.entity_splice:
        dataset = dataset.assign(_entity_splice(prompts.choose_twins(kept, [*donors], study.seed), scorer))
    scorer.note("Fitting the readers")
    settings = readers.Settings(seed=study.seed, **study.readers.model_dump(exclude={"counts_at"}))
    dataset = dataset.assign(readers.fit(dataset, study.scaled_depths(scorer.checkpoint.blocks), settings))
    thresholds = xr.Dataset(study.readers.counts_at.model_dump()).to_dataarray("component")
    dataset["reader_threshold"] = labelled(thresholds, "the same-layer gate")
    dataset.attrs = {f"verdict_{name}": value for name, value in study.verdicts.model_dump().items()}
    dataset.attrs |= {f"reader_{name}": value for name, value in vars(settings).items()}
    dataset.attrs |= {"result": "address", "title": "Address", "bootstrap_seed": study.seed}
    return dataset.assign(summarise(dataset))


def _sites(scorer: Scorer, at: tuple[int, ...]) -> dict[int, Site]:
    """The site at the input of each block but the first, by that block."""
    return {layer: Site(layer - 1, at) for layer in range(1, scorer.checkpoint.blocks)}


def _score(scorer: Scorer, by_prompt: Sequence[Cells[Query]], title: str, patches_per_row: int = 1) -> Cells[Score]:
    """Score the queries of each prompt, with `PER_JOB` prompts in a job."""
    groups = [Cells.join(by_prompt[at : at + PER_JOB]) for at in range(0, len(by_prompt), PER_JOB)]
    return scorer.score(groups, title, patches_per_row=patches_per_row)


def _query(fact: Fact, *reads: Probe | Capture, edit: Edit | None = None) -> Query:
    """A query for the next-token distribution, the log probability of the fact's answer, and any further reads."""
    target = Probe("target", fact.prompt.last, fact.token)
    return Query(fact.prompt, (target, Distribution(), *reads), (edit,) if edit else ())


def _summary(score: Score) -> Summary:
    assert score.summary
    return score.summary


def _top(score: Score) -> int:
    return _summary(score).top_tokens[0]


def _margins(scores: Cells[Score], facts: Cells[Fact]) -> Cells[float]:
    """The target's log probability, less its best rival's."""
    margins = []
    for (labels, score), fact in zip(scores, facts.at(scores).values, strict=True):
        likeliest, second = _summary(score).top_logp
        best_rival = second if _top(score) == fact.token else likeliest
        margins.append((labels, score.probes["target"] - best_rival))
    return Cells(margins)


def _native(facts: Cells[Fact], scorer: Scorer) -> tuple[xr.Dataset, list[Fact]]:
    """Each prompt's answer and states, and the facts that are answered rightly in one token."""
    queries = facts.map(lambda fact: _query(fact, *map(Capture, _sites(scorer, fact.last.at).values())))
    scores = _score(scorer, [Cells([cell]) for cell in queries], "Native answers")
    answered = zip(facts, scores.at(facts).values, strict=True)
    right = Cells((labels, fact.answer_tokens == (_top(score),)) for (labels, fact), score in answered)
    states = scores.spread("layer", lambda score: {site.layer + 1: state[0] for site, state in score.states.items()})
    decode = scorer.checkpoint.tokenizer.decode
    variables = {
        "prompt": facts.map(lambda fact: fact.text).array("the prompt"),
        "answer": facts.map(lambda fact: fact.answer).array("the right answer"),
        "answer_length": facts.map(lambda fact: len(fact.answer_tokens)).array("tokens in the right answer"),
        "native_answer": scores.map(lambda score: decode([_top(score)])).array("the likeliest next token"),
        "kept": right.array("answered rightly, in one token"),
        "state": states.array("the block's input at the last position", along=["unit"]),
    }
    return xr.Dataset(variables), facts.at(Cells(cell for cell in right if cell[1])).values


def _require_enough(native: xr.Dataset, found: int, wanted: int) -> None:
    """Refuse a model that knows too few facts. `found` and `wanted` count recipients that have donors."""
    kept = native["kept"]
    entities = int((kept.any("wording").sum("relation") >= 2).sum())
    if entities < MIN_ENTITIES or found < wanted:
        dropped = native[["prompt", "answer", "native_answer", "kept"]].to_dataframe(PROMPT).query("~kept")
        refuse_any(
            f"The model knows too few of these facts. It answers {int(kept.sum())} of {kept.size} prompts rightly in "
            f"one token, which leaves {entities} entities with two relations and {found} recipients with donors; "
            f"the study needs {MIN_ENTITIES} and {wanted}. Use a larger model, or more facts or wordings.",
            [f"{row.prompt!r} → {row.native_answer!r}, not {row.answer!r}" for row in dropped.itertuples()]
            or ["no prompt was dropped, but too many share an answer"],
        )


def _floor(facts: Cells[Fact], scorer: Scorer) -> xr.DataArray:
    """Splice each prompt's state back into itself at every layer, and refuse unless no logit moves."""
    by_prompt = []
    for labels, fact in facts:
        edits = {layer: Edit(site, Swap(fact.last)) for layer, site in _sites(scorer, fact.last.at).items()}
        patched = [(labels | {"layer": layer}, _query(fact, edit=edit)) for layer, edit in edits.items()]
        by_prompt.append(Cells([(labels, _query(fact)), *patched]))
    changes = _score(scorer, by_prompt, "Splice floor").having("layer").map(lambda s: _summary(s).logit_change)
    if floor := np.max(changes.values):
        raise Refusal(
            f"The splice floor is {floor:.3g}, not 0: a prompt's own state moved its logits. "
            "No arm was scored. Try another device, and report this."
        )
    return changes.array("largest logit change from the prompt's own state")


def _arms(donors: dict[Fact, list[Fact]], scorer: Scorer) -> xr.Dataset:
    """Transplant each arm's donor into its recipient, at the last token."""
    splices = {}
    for fact, by_arm in donors.items():
        arms = zip(ARMS, by_arm, strict=True)
        splices[fact] = {arm: Splice(donor, fact.last.at, donor.last.at) for arm, donor in arms}
    return _transplant(splices, scorer, "Arms")


def _entity_splice(twins: dict[Fact, Fact], scorer: Scorer) -> xr.Dataset:
    """Transplant from each fact's twin, whose entity has as many tokens: at those tokens, and then at all."""
    if not twins:
        raise Refusal("No two entities have as many tokens, so they cannot be spliced. Leave out --entity-splice.")
    arms = []
    for name in SPLICES:  # apart, since a tree's rows are all as long as its longest
        splices = {}
        for fact, twin in twins.items():
            at = fact.entity_at if name == "entity_tokens" else tuple(range(len(fact.prompt.tokens)))
            splices[fact] = {name: Splice(twin, at, at)}
        arms.append(_transplant(splices, scorer, f"Splice of the {name}"))
    both = xr.concat(arms, "arm", data_vars="minimal", coords="minimal", compat="override")
    queries = [Cells([({"recipient": fact.text}, _query(twin))]) for fact, twin in twins.items()]
    in_donor = _score(scorer, queries, "Their donors").map(lambda score: score.probes["target"])
    both["donor_own_logp"] = in_donor.array("log probability of the donor's answer, in the donor", "nats")
    return both.rename({name: f"splice_{name}" for name in [*both.data_vars, "arm", "recipient"]})


def _transplant(splices: dict[Fact, dict[str, Splice]], scorer: Scorer, title: str) -> xr.Dataset:
    """Make each splice at every layer, and measure its effect. `splices` is keyed by recipient, and then by arm."""
    facts = Cells(({"recipient": fact.text}, fact) for fact in splices)
    by_prompt = []
    for labels, fact in facts:
        cells = [(labels | {"unpatched": True}, _query(fact))]
        for arm, splice in splices[fact].items():
            answer = Probe("donor", fact.prompt.last, splice.donor.token)
            swap = Swap(Span(splice.donor.prompt, splice.donor_at))
            for layer, site in _sites(scorer, splice.recipient_at).items():
                cells.append((labels | {"arm": arm, "layer": layer}, _query(fact, answer, edit=Edit(site, swap))))
        by_prompt.append(Cells(cells))
    scores = _score(scorer, by_prompt, title, patches_per_row=max(map(len, splices.values())))
    patched = scores.having("arm")
    r0 = _margins(scores.having("unpatched"), facts)
    donors = facts.spread("arm", lambda fact: {arm: splice.donor for arm, splice in splices[fact].items()})
    summaries = patched.map(_summary)
    return xr.Dataset(
        {
            "recipient_entity": facts.map(lambda fact: fact.entity).array("the recipient's entity"),
            "target_token": facts.map(lambda fact: fact.token).array("id of the recipient's answer"),
            "baseline_margin": r0.array("R0: target margin with no transplant", "nats").squeeze("unpatched", drop=True),
            "donor_prompt": donors.map(lambda donor: donor.text).array("the donor's prompt"),
            "donor_token": donors.map(lambda donor: donor.token).array("id of the donor's answer"),
            "top_token": patched.map(_top).array("id of the likeliest next token"),
            "kl": summaries.map(lambda summary: summary.kl).array("KL(unpatched ‖ patched)", "nats"),
            "target_margin": _margins(patched, facts).array("target less its best rival", "nats"),
            "target_logp": patched.map(lambda s: s.probes["target"]).array("log p of the target", "nats"),
            "donor_logp": patched.map(lambda s: s.probes["donor"]).array("log p of the donor's answer", "nats"),
            "logit_change": summaries.map(lambda summary: summary.logit_change).array("largest change in a logit"),
        }
    )
