"""No text's score depends on what else is in its tree or batch, even in models that look at the whole forward."""

import pytest

from patchstudy.study.measure.controls import random_basis
from patchstudy.traces import crosscheck
from patchstudy.traces.errors import EngineError
from patchstudy.traces.gradients import das
from patchstudy.traces.job.edits import Edit, Swap
from patchstudy.traces.job.fits import Example, Fit
from patchstudy.traces.job.prompts import Prompt, Span
from patchstudy.traces.job.queries import Job, Query
from patchstudy.traces.job.reads import Candidate
from patchstudy.traces.job.sites import Site
from patchstudy.traces.plans.limits import Limits
from support import engine_for, load, ok, reference, tiny, write

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [8.0] * 4,
    "original_max_position_embeddings": 12,
}
QUIRKS = {
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 12, "max_position_embeddings": 96},
    "llama4_text": {"floor_scale": 16, "attn_scale": 1.0},
}
ANSWER = (Candidate("answer", (5, 6)),)
SHORT = [Prompt.of((2, word, 30, 40, 50, 60)) for word in range(20, 26)]
LONG = Prompt.of((2, *range(70, 90)))


def patched(prompt, donor):
    return Query(prompt, ANSWER, (Edit(Site(1, (2,)), Swap(Span(donor, (2,)))),))


@pytest.fixture(scope="module", params=QUIRKS)
def folder(request, tmp_path_factory):
    return tiny.save(tiny.build(request.param, **QUIRKS[request.param]), tmp_path_factory.mktemp("model"))


def test_each_text_scores_as_it_does_alone(folder, monkeypatch):
    queries = [Query(prompt, ANSWER) for prompt in (*SHORT, LONG)]
    queries += [patched(SHORT[0], donor) for donor in (*SHORT[1:], LONG)] + [patched(LONG, SHORT[0])]
    engine, hooked = engine_for(folder), reference.Hooked(folder)
    alone = [reference.answer(hooked, query)["logp"]["answer"] for query in queries]

    def together():
        [scores] = engine.score([Job(tuple(queries), stem=1, patches_per_row=2)], "tree")
        return [score.totals["answer"] for score in scores]

    assert together() == pytest.approx(alone, abs=1e-4)
    assert sum(map(engine.checkpoint.limits.fits_a_tree, queries)) == len(queries) - 3
    monkeypatch.setattr(Limits, "apply", False)
    assert together()[:6] != pytest.approx(alone[:6], abs=1e-2)


def test_das_trains_alike_in_both_engines(folder):
    engine = engine_for(folder)
    examples = [Example((Span(prompt, (2,)),), (Span(SHORT[0], (2,)),), (5,)) for prompt in (*SHORT[1:], LONG)]
    for batch in (examples[:1], examples[:-1], examples):
        fit = Fit((Site(1, ()),), (random_basis(0, 32, 4),), (tuple(batch),))
        [tree], [literal] = (das.Training(engine, method, [fit], 1e-3, None).steps() for method in ("tree", "literal"))
        assert max(crosscheck.difference(tree[query], literal[query]) for query in literal) < 1e-4


@pytest.mark.parametrize("has_a_short_one", [True, False])
def test_a_result_says_that_long_texts_ran_literally(folder, has_a_short_one):
    lines = [" ".join(["The guard watched the surgeon."] * 5), *["The dean left."] * has_a_short_one]
    shown = ok("surprisal", "--run", "run", "--model", folder, "--items", write("texts.txt", "\n".join(lines)))
    assert "those ran literally" in " ".join(shown.split()) and "audit passed" in ok("audit", "run")
    assert load("run", "surprisal").attrs["engine"] == ("tree" if has_a_short_one else "literal")


def test_an_answer_that_crosses_longropes_switch_is_refused(tmp_path):
    engine = engine_for(tiny.save(tiny.build("phi3", **QUIRKS["phi3"]), tmp_path / "model"))
    for method in ("tree", "literal"):
        with pytest.raises(EngineError, match="runs past position 12"):
            engine.score([Job((Query(Prompt.of(LONG.tokens[:11]), ANSWER),))], method)
