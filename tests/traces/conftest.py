from dataclasses import replace

import pytest

from patchstudy.study.measure.controls import random_basis
from patchstudy.traces import crosscheck
from patchstudy.traces.backends.local import Local
from patchstudy.traces.engine import Engine
from patchstudy.traces.job.edits import Edit, NormMatched, RandomDirection, Swap, Toward
from patchstudy.traces.job.prompts import Prompt, Span
from patchstudy.traces.job.queries import Job, Query
from patchstudy.traces.job.reads import Candidate, Probe
from patchstudy.traces.models.checkpoint import read_checkpoint
from patchstudy.traces.models.source import resolve
from support import places_in, reference

RECIPIENT = Prompt.of((2, 20, 30, 40, 50, 60, 70))
OTHER = Span(Prompt.of((2, 21, 32, 42, 52)), (2, 4))
READS = Candidate("next", (5, 6)), Probe("probe", 5, 7)


@pytest.fixture
def hold_to_hooks(model):
    """Checks changes of one kind in both engines. `plain(change, states)` gives the new states, as (token, unit).

    They are made at each component: alone, as both norm-matched controls, within a subspace, and beside a swap.
    """
    checkpoint = read_checkpoint(resolve(str(model())))
    engine = Engine(checkpoint, Local.load(checkpoint, "cpu"))
    hooked = reference.Hooked(model())

    def edits_of(change):
        random = NormMatched(change, RandomDirection(1))
        for place in (places_in(checkpoint, 0)[0], *places_in(checkpoint, 1)):
            site = replace(place, at=(2, 3))
            basis = random_basis(0, checkpoint.width(site), 3)
            yield Edit(site, change)
            yield Edit(site, random)
            yield Edit(site, NormMatched(change, Toward(OTHER)))
            yield Edit(site, change, within=basis)
            yield Edit(site, random, within=basis)
            yield Edit(site, Swap(OTHER))

    def hold(changes, plain):
        baseline = Query(RECIPIENT, READS)
        patched = [Query(RECIPIENT, READS, (edit,)) for change in changes for edit in edits_of(change)]
        queries = (baseline, *patched)
        by_name = {type(change).__name__: plain for change in changes}
        expected = [reference.answer(hooked, query, changes=by_name) for query in queries]
        for method in ("literal", "tree"):
            # Side by side, so that the tree makes different changes in one write.
            [scores] = engine.score([Job(queries, 1, 6 * len(changes))], method)
            for score, hooks in zip(scores, expected, strict=True):
                assert score.totals | score.probes == pytest.approx(hooks["logp"], abs=1e-4)
                assert score.norms == pytest.approx(hooks["norms"], abs=1e-3)
            assert all(crosscheck.difference(score, scores[0]) > 1e-4 for score in scores[1:])

        # The cross-check takes the change for a patch that moves a score, and prefers it to its control.
        answers = dict(zip(queries, scores, strict=True))
        alone, control = patched[:2]
        sample, moved = crosscheck.sample({q: answers[q] for q in (baseline, control, alone)}, checkpoint.blocks, 0)
        assert moved and sample.queries == (baseline, alone)
        assert control.can_move and not alone.is_identity

    return hold
