"""How far rounding moves a model's scores below float32.

Each prompt is scored twice, once with its states after the first block moved by a rounding's worth. All later rounding
then falls anew, as it does after a patch. That needs no float32 copy of the model, so it works on a server too.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from patchstudy.traces import crosscheck
from patchstudy.traces.job.edits import Edit, Jitter, RandomDirection
from patchstudy.traces.job.queries import Job, Query
from patchstudy.traces.job.reads import Distribution
from patchstudy.traces.job.scores import Score
from patchstudy.traces.job.sites import Site

if TYPE_CHECKING:
    from patchstudy.traces.engine import Engine

SAMPLES = 24  # a short table's prompts are each jittered in several ways
MARGIN = 2  # a check's tolerance, as a multiple of the largest change that was seen
STATES = 0.05  # the relative tolerance for states and norms: bfloat16 keeps 8 bits


@dataclass(frozen=True)
class Noise:
    effect: float  # nats: the root mean square change in the log odds of a prompt's two answers
    largest: float  # nats: the largest change in any log probability
    largest_logit: float

    @property
    def tolerances(self) -> dict[str, float]:
        """What each numerical check must allow."""
        nats = MARGIN * self.largest
        logits = MARGIN * self.largest_logit
        return {"identity": nats, "engines": nats, "causal_prefix": logits, "states": STATES, "norm": STATES}


def measure(engine: Engine, queries: Sequence[Query]) -> Noise:
    """Measure the noise on unpatched queries that have one candidate each, or two.

    The literal engine does it, since a fault in the tree would otherwise widen the check that is to catch it.
    """
    plain = [replace(query, reads=(*query.reads, Distribution())) for query in map(crosscheck.thinned, queries)]
    plain = list(itertools.islice(itertools.cycle(plain), max(SAMPLES, len(plain))))
    jittered = [_jittered(query, seed) for seed, query in enumerate(plain)]
    [scores] = engine.score([Job((*plain, *jittered))], "literal")
    both = list(zip(scores[: len(plain)], scores[len(plain) :], strict=True))
    changes = [_log_odds(after) - _log_odds(before) for before, after in both]
    return Noise(
        effect=math.sqrt(np.mean(np.square(changes))),
        largest=max(crosscheck.difference(_answers(before), _answers(after)) for before, after in both),
        largest_logit=max(after.summary.logit_change for _, after in both if after.summary),
    )


def _jittered(query: Query, seed: int) -> Query:
    every_token = Site(0, tuple(range(len(query.prompt.tokens))))
    return replace(query, edits=(Edit(every_token, Jitter(RandomDirection(seed))),))


def _log_odds(score: Score) -> float:
    """The first candidate's log-probability, less that of any rival."""
    first, *rivals = score.totals.values()
    return first - sum(rivals)


def _answers(score: Score) -> Score:
    """A score with only its candidates, and its sets' members."""
    return Score(candidates=score.candidates, members=score.members)
