"""Hold each dictionary to the model: by its site, its width, and the variance that it explains."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from patchstudy.analysis import deviations
from patchstudy.analysis.spec.circuit import WHOLE_PROMPT
from patchstudy.analysis.spec.dictionaries import DictionaryFile
from patchstudy.analysis.spec.sites import NamedSite
from patchstudy.analysis.spec.tests import Test
from patchstudy.traces.job.queries import Job, Query
from patchstudy.traces.job.reads import Capture
from patchstudy.traces.job.sites import Site

from ..errors import Refusal
from ..measure.scorer import Scorer
from ..measure.sites import require_site
from ..record.kind import Stage
from . import prompts
from .design import Design
from .prompts import Item, Tokens

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine
    from patchstudy.traces.models.checkpoint import Checkpoint

_MOST_PAIRS = 250  # on which the variance is measured
_TOKENS_AT_ONCE = 128


def used_by(tests: Iterable[Test]) -> list[DictionaryFile]:
    """The dictionaries of these tests' features. Refuses a feature that has none."""
    return list(dict.fromkeys(file for test in tests for file in test.used_dictionaries))


def checked(stage: Stage[Design], tests: Iterable[Test]) -> Stage[Design]:
    """The stage, which first refuses a dictionary of these tests that does not fit, and records how well each does."""
    files = used_by(tests)
    if not files:
        return stage
    explained: dict[str, float] = {}

    def check(design: Design, checkpoint: Checkpoint) -> None:
        for file in files:
            file.require_unchanged()
            _require_its_site(file, checkpoint)
        stage.check(design, checkpoint)

    def trial(design: Design, engine: Engine) -> None:
        from patchstudy.traces.plans.dictionaries import coder

        coder.cache_clear()  # of earlier stages' dictionaries
        explained.update({f"{file.name} ({file.where})": _explained(design, file, engine) for file in files})
        if stage.code:
            stage.trial(design, engine)

    def measure(design: Design, scorer: Scorer, **fits: Any) -> xr.Dataset:
        result = stage.measure(design, scorer, **fits)
        notes = [
            deviations.note(f"The dictionary {name} explains {share:.0%} of the variance in the development prompts")
            for name, share in explained.items()
        ]
        disclosed = deviations.as_attrs([*deviations.of(result.attrs), *notes])
        return result.assign_attrs(disclosed, variance_explained=json.dumps(explained, ensure_ascii=False))

    return replace(stage, check=check, trial=trial, needs_a_trial=True, measure=measure)


def _require_its_site(file: DictionaryFile, checkpoint: Checkpoint) -> None:
    require_site(NamedSite(WHOLE_PROMPT, file.place), checkpoint)
    if file.card.width != checkpoint.hidden_size:
        raise Refusal(
            f"The dictionary {file.name} reads {file.card.width:,} units, and the states of "
            f"{checkpoint.source.location} have {checkpoint.hidden_size:,}. Give one for this model."
        )


def _explained(design: Design, file: DictionaryFile, engine: Engine) -> float:
    """1 − its squared error over that of the states' mean. Refuses a dictionary that does worse than the mean."""
    import torch

    from patchstudy.traces import feature_kernel
    from patchstudy.traces.plans.dictionaries import coder

    pairs = design.side("development") or design.pairs  # `study.patch` may be given none
    items = prompts.build(design, pairs[:: math.ceil(len(pairs) / _MOST_PAIRS)], engine.checkpoint)
    weights = coder(file.place.dictionary)
    count, total, squares, error = 0, np.zeros(file.card.width), 0.0, 0.0
    for _, _, states in captured(engine, items, replace(file.place, dictionary=None), WHOLE_PROMPT):
        given = torch.from_numpy(states).to(weights["weights"]["b_dec"])
        rebuilt = feature_kernel.decode(weights, feature_kernel.encode(weights, given)) + weights["weights"]["b_dec"]
        read = feature_kernel.as_it_is_read(weights, given).cpu().double().numpy()
        count, total, squares = count + len(read), total + read.sum(axis=0), squares + np.square(read).sum()
        error += np.square(read - rebuilt.cpu().numpy()).sum()
    explained = float(1 - error / (squares - total @ total / count))
    if not explained > 0:
        first = "" if all(each.after_bos for each in items[0].tokens.values()) else " These prompts have no BOS."
        raise Refusal(
            f"The dictionary {file.name} does worse than the states' mean at {file.where}: the variance that it "
            f"explains is {explained:.2f}. It may be for another model or block, or expect a centred or rescaled "
            f"stream, which its cfg.json does not say.{first} No family was scored."
        )
    return explained


def captured(
    engine: Engine, items: Sequence[Item], place: Site, region: str
) -> Iterator[tuple[str, Tokens, np.ndarray]]:
    """Each prompt's condition and tokens, with its unpatched states in a region, as (token, unit)."""
    from patchstudy.traces.plans.packing import in_rows

    every = [each for item in items if item.has_region(region) for each in item.tokens.items()]
    for some in in_rows(every, lambda each: len(each[1].prompt.tokens), _TOKENS_AT_ONCE):
        sites = [replace(place, at=tokens.at(region)) for _, tokens in some]
        job = Job(tuple(Query(tokens.prompt, (Capture(site),)) for (_, tokens), site in zip(some, sites, strict=True)))
        [scores] = engine.score([job], "tree" if engine.runs_as_tree else "literal")
        for (condition, tokens), site, score in zip(some, sites, scores, strict=True):
            yield condition, tokens, score.states[site]
