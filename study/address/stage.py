"""Run ADDRESS-BUILD-1: native answers, the splice floor, the arms, and then the readers.

The site is the input of block L, which is the output of block L − 1.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from patchstudy.analysis.address import readers
from patchstudy.analysis.address.summary import ARMS, PROMPT, SPLICES, summarise
from patchstudy.traces.job import Job, Patch, Query, Score, Span

from .. import models, start, terminal
from ..arrays import variable
from ..attempt import attempt, stamp, verified
from ..errors import Refusal, refuse_any
from ..files import TextFile
from ..models import Model
from ..scoring import Scorer
from ..start import Opened, Request
from ..tokens import Encoder
from . import prompts
from .design import ADDRESS, MIN_ENTITIES, Design
from .prompts import Fact

PER_JOB = 48  # prompts: enough rows to keep a matrix product busy, few enough to save often


def address(request: Request) -> None:
    def align(design: Design, model: Model) -> list[Fact]:
        return prompts.build(design, Encoder(models.describe(model)), **request.choices)

    def describe(design: Design, ladder: list[Model], _: dict[str, TextFile]) -> dict[str, Any]:
        if len(ladder) > 1:
            raise Refusal("This study has no ladder. Name one model.")
        record = start.departures(ADDRESS, design, ladder)
        if request.choices["continent"]:
            record["deviations"].append("A third relation, continent, and one example before every prompt")
        return record

    run = start.begin(ADDRESS, request, align, describe)
    with run.folder.locked():
        if not run.folder._finished("address"):
            run.checkpoint(run.ladder[0])
            _run(run, align(run.design, run.ladder[0]))
    terminal.show_result(run.folder, "address")


def _run(run: Opened[Design], facts: list[Fact]) -> None:
    study, model = run.design.study, run.ladder[0]
    checkpoint = run.checkpoint(model)
    labels = {dim: list(dict.fromkeys(getattr(fact, dim) for fact in facts)) for dim in PROMPT}
    grid = xr.Dataset(coords={**labels, "layer": np.arange(1, checkpoint.blocks)})
    with attempt(run, "address", model) as scorer:
        dataset = _native(grid, facts, scorer)
        kept = list(itertools.compress(facts, dataset["kept"].values.flat))
        donors = prompts.choose_donors(kept, study.recipients, study.seed)
        _require_enough(dataset, len(donors), study.recipients)
        dataset["splice_floor"] = _floor(grid, facts, scorer)
        dataset = dataset.assign(_arms(grid, donors, scorer))
        if run.folder.record["choices"]["entity_splice"]:
            dataset = dataset.assign(_entity_splice(grid, prompts.choose_twins(kept, [*donors], study.seed), scorer))
        terminal.note("Fitting the readers")
        settings = readers.Settings(seed=study.seed, **study.readers.model_dump(exclude={"counts_at"}))
        dataset = dataset.assign(readers.fit(dataset, study.scaled_depths(checkpoint.blocks), settings))
        gate = study.readers.counts_at.model_dump()
        dataset["reader_threshold"] = variable(
            dataset, ["component"], [gate[name] for name in dataset["component"].values], "the same-layer gate"
        )
        dataset.attrs = {f"verdict_{name}": value for name, value in study.verdicts.model_dump().items()}
        dataset.attrs |= {f"reader_{name}": value for name, value in vars(settings).items()}
        dataset.attrs |= {"result": "address", "title": "Address", "bootstrap_seed": study.seed}
        dataset = stamp(dataset.assign(summarise(dataset)), scorer, model, "exploratory")
        run.folder.publish("address", verified(dataset))


def _score(scorer: Scorer, groups: Sequence[Sequence[Query]], label: str) -> list[list[Score]]:
    """Each group is one prompt's queries."""
    jobs = [Job(tuple(itertools.chain(*groups[at : at + PER_JOB]))) for at in range(0, len(groups), PER_JOB)]
    scores = itertools.chain(*scorer.score(jobs, label))
    return [[next(scores) for _ in group] for group in groups]


def _read(fact: Fact, *others: Fact, **more: Any) -> Query:
    """The next-token distribution, with the log probability of its own answer and of the others'."""
    probes = tuple((fact.last.at[0], each.token) for each in (fact, *others))
    return Query(fact.prompt, probes=probes, distribution=True, **more)


def _top(score: Score) -> int:
    assert score.top_tokens
    return score.top_tokens[0]


def _margin(score: Score, fact: Fact) -> float:
    assert score.top_logp
    return score.probes[0] - score.top_logp[_top(score) == fact.token]


def _native(grid: xr.Dataset, facts: list[Fact], scorer: Scorer) -> xr.Dataset:
    blocks = tuple(layer - 1 for layer in grid["layer"].values.tolist())
    scores = [score for [score] in _score(scorer, [[_read(f, capture=blocks)] for f in facts], "Native answers")]
    pieces = Encoder(scorer.engine.checkpoint).pieces(tuple(map(_top, scores)))
    right = [fact.answer_tokens == (_top(score),) for fact, score in zip(facts, scores, strict=True)]
    states = np.stack([np.asarray(score.states) for score in scores])
    return grid.assign(
        prompt=variable(grid, PROMPT, [fact.text for fact in facts], "the prompt"),
        answer=variable(grid, PROMPT, [fact.answer for fact in facts], "the right answer"),
        answer_length=variable(grid, PROMPT, [len(f.answer_tokens) for f in facts], "tokens in the right answer"),
        native_answer=variable(grid, PROMPT, pieces, "the likeliest next token"),
        kept=variable(grid, PROMPT, right, "answered rightly, in one token"),
        state=variable(grid, (*PROMPT, "layer", "unit"), states, "the block's input at the last position"),
    )


def _require_enough(native: xr.Dataset, found: int, wanted: int) -> None:
    kept = native["kept"]
    entities = int((kept.any("wording").sum("relation") >= 2).sum())
    if entities < MIN_ENTITIES or found < wanted:
        dropped = native[["prompt", "answer", "native_answer"]].to_dataframe(PROMPT)[~kept.values.ravel()]
        refuse_any(
            f"The model knows too few of these facts. It answers {int(kept.sum())} of {kept.size} prompts rightly in "
            f"one token, which leaves {entities} entities with two relations and {found} recipients with donors; "
            f"the study needs {MIN_ENTITIES} and {wanted}. Use a larger model, or more facts or wordings.",
            [f"{row.prompt!r} → {row.native_answer!r}, not {row.answer!r}" for row in dropped.itertuples()]
            or ["no prompt was dropped, but too many share an answer"],
        )


def _floor(grid: xr.Dataset, facts: list[Fact], scorer: Scorer) -> xr.DataArray:
    layers = grid["layer"].values.tolist()
    groups = [
        [_read(fact), *(_read(fact, patch=Patch(layer - 1, fact.last.at, fact.last)) for layer in layers)]
        for fact in facts
    ]
    changes = [score.logit_change for own in _score(scorer, groups, "Splice floor") for score in own[1:]]
    if max(changes) != 0:
        raise Refusal(
            f"The splice floor is {max(changes):.3g}, not 0: a prompt's own state moved its logits. "
            "No arm was scored. Try another device, and report this."
        )
    return variable(grid, (*PROMPT, "layer"), changes, "largest logit change from the prompt's own state")


def _arms(grid: xr.Dataset, donors: dict[Fact, list[Fact]], scorer: Scorer) -> xr.Dataset:
    splices = {fact: [(donor, fact.last.at, donor.last.at) for donor in four] for fact, four in donors.items()}
    return _transplant(grid.assign_coords(arm=ARMS), splices, scorer, "Arms")


def _entity_splice(grid: xr.Dataset, twins: dict[Fact, Fact], scorer: Scorer) -> xr.Dataset:
    if not twins:
        raise Refusal("No two entities have as many tokens, so they cannot be spliced. Leave out --entity-splice.")
    arms = []
    for name in SPLICES:  # apart, since a tree's rows are all as long as its longest
        places = {f: f.entity_at if name == "entity_tokens" else tuple(range(len(f.prompt.tokens))) for f in twins}
        splices = {fact: [(twins[fact], at, at)] for fact, at in places.items()}
        arms.append(_transplant(grid.assign_coords(arm=[name]), splices, scorer, f"Splice of the {name}"))
    both = xr.concat(arms, "arm", data_vars="minimal", coords="minimal", compat="override")
    own = [score.probes[0] for [score] in _score(scorer, [[_read(twin)] for twin in twins.values()], "Their donors")]
    both["donor_own_logp"] = variable(
        both, ["recipient"], own, "log probability of the donor's answer, in the donor", "nats"
    )
    return both.rename({name: f"splice_{name}" for name in [*both.data_vars, "arm", "recipient"]})


Splice = tuple[Fact, tuple[int, ...], tuple[int, ...]]  # the donor, the recipient's indices and the donor's


def _transplant(grid: xr.Dataset, splices: dict[Fact, list[Splice]], scorer: Scorer, label: str) -> xr.Dataset:
    layers = grid["layer"].values.tolist()
    groups = [
        [
            _read(fact),
            *(
                _read(fact, donor, patch=Patch(layer - 1, at, Span(donor.prompt, source)))
                for (donor, at, source), layer in itertools.product(own, layers)
            ),
        ]
        for fact, own in splices.items()
    ]
    scores = dict(zip(splices, _score(scorer, groups, label), strict=True))
    grid = grid.assign_coords(recipient=[fact.text for fact in splices])
    patched = [(score, fact) for fact, own in scores.items() for score in own[1:]]
    donors = [donor for own in splices.values() for donor, _, _ in own]
    one, pair, cell = ["recipient"], ["recipient", "arm"], ["recipient", "arm", "layer"]
    r0 = [_margin(own[0], fact) for fact, own in scores.items()]
    return xr.Dataset(
        {
            "recipient_entity": variable(grid, one, [fact.entity for fact in splices], "the recipient's entity"),
            "target_token": variable(grid, one, [fact.token for fact in splices], "id of the recipient's answer"),
            "baseline_margin": variable(grid, one, r0, "R0: target margin with no transplant", "nats"),
            "donor_prompt": variable(grid, pair, [donor.text for donor in donors], "the donor's prompt"),
            "donor_token": variable(grid, pair, [donor.token for donor in donors], "id of the donor's answer"),
            "top_token": variable(grid, cell, [_top(s) for s, _ in patched], "id of the likeliest next token"),
            "kl": variable(grid, cell, [s.kl for s, _ in patched], "KL(unpatched ‖ patched)", "nats"),
            "target_margin": variable(grid, cell, [_margin(*p) for p in patched], "target less its best rival", "nats"),
            "target_logp": variable(grid, cell, [s.probes[0] for s, _ in patched], "log p of the target", "nats"),
            "donor_logp": variable(
                grid, cell, [s.probes[1] for s, _ in patched], "log p of the donor's answer", "nats"
            ),
            "logit_change": variable(grid, cell, [s.logit_change for s, _ in patched], "largest change in a logit"),
        }
    )
