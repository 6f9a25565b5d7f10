"""The cross-check tells rounding from a fault, and checks a set of answers on a few of its members."""

from dataclasses import replace

import pytest
import torch

from patchstudy import study
from patchstudy.study.measure.checks import Checks
from patchstudy.traces import crosscheck
from patchstudy.traces.backends import shortcuts, widening
from patchstudy.traces.engine import Engine
from patchstudy.traces.job.prompts import Prompt
from patchstudy.traces.job.queries import Job, Query
from patchstudy.traces.job.reads import Candidate
from patchstudy.traces.plans import literal, prefixes
from support import EQUAL_PAIRS, engine_for, outside, rows

TOLERANCES = {"identity": 1e-4, "causal_prefix": 1e-5, "engines": 1e-3}
QUERIES = [Query(Prompt.of((2, token, 30)), (Candidate("next", (5,)),)) for token in range(10, 50)]


def nudged(score, by):
    return replace(score, candidates={name: [logp[0] + by, *logp[1:]] for name, logp in score.candidates.items()})


def check_with(engine, monkeypatch, error):
    """Cross-check `QUERIES`, when each score is off by `error(query, method, float64, size of its job)`."""
    score = Engine.score

    def erring(engine, jobs, method, float64=False):
        [job], [scores] = jobs, score(engine, jobs, method, float64)
        both = zip(job.queries, scores, strict=True)
        return [[nudged(each, error(query, method, float64, len(scores))) for query, each in both]]

    monkeypatch.setattr(Engine, "score", erring)
    checks = Checks(engine, TOLERANCES)
    checks.across_engines(dict(zip(QUERIES, engine.score([Job(tuple(QUERIES))], "tree")[0], strict=True)))
    return checks


@pytest.fixture(scope="module")
def engine(model):
    return engine_for(model())


def test_rounding_that_the_sample_happens_to_lack_is_found_in_other_queries(engine, monkeypatch):
    def error(query, method, float64, size):
        is_in_the_sample = method == "literal" and size == 3
        return 0 if float64 or is_in_the_sample else 5e-3

    checks = check_with(engine, monkeypatch, error)
    assert checks.in_float64["engines"] < 1e-8 and checks.rounding == pytest.approx(5e-3, rel=0.01)


def test_a_fault_of_the_whole_batch_is_refused_though_rounding_is_larger(engine, monkeypatch):
    def error(query, method, float64, size):
        return 2e-3 * (method == "tree" and size == len(QUERIES)) + 0.05 * (method == "literal" and not float64)

    with pytest.raises(study.Refusal, match="A test in float64 shows that this is not rounding"):
        check_with(engine, monkeypatch, error)


def test_a_fault_that_float64_does_not_meet_is_refused_as_what_it_is(engine, monkeypatch):
    with pytest.raises(study.Refusal, match=r"They agree in float64, but .* and 37 more queries"):
        check_with(engine, monkeypatch, lambda query, method, float64, size: 0.01 * (method == "tree" and not float64))


def test_attention_keeps_its_precision_when_the_keys_share_a_large_offset():
    query, key, value = torch.randn(3, 1, 2, 40, 64, generator=torch.Generator().manual_seed(0))
    key = key + 1e4
    exact = torch.softmax(query.double() @ key.double().mT / 8, -1) @ value.double()
    plain = torch.softmax(query @ key.mT / 8, -1) @ value
    found, _ = shortcuts.attention(None, query, key, value, torch.zeros(1))
    assert (found.transpose(1, 2) - exact).abs().max() < 1e-5 < 1e-3 < (plain - exact).abs().max()


def test_a_large_weight_is_widened_in_parts(monkeypatch):
    monkeypatch.setattr(widening, "_AT_ONCE", 20)
    layer, states = torch.nn.Linear(8, 11), torch.randn(2, 3, 8, dtype=torch.float64)
    with widening._Widened(torch.float64):
        found = layer(states)
    assert torch.allclose(found, layer.double()(states), atol=1e-14, rtol=0)


def with_sets(size):
    nouns = ["guard", "baker", "pilot", "boxer", "poet", "dean", "owner", "pupil"]
    tails = [f"{one} {other}" for one in nouns for other in nouns][:size]
    answers = {
        f"{side}_answers": [f"{verb} {tail}" for tail in tails] for side, verb in (("base", "was"), ("source", "by"))
    }
    return [{key: row[key] for key in ("base", "source")} | answers for row in rows(EQUAL_PAIRS)[:1]]


def test_the_literal_forwards_do_not_grow_with_a_set(model, monkeypatch):
    plan, forwards = literal.plan, []

    def counting(job, width):
        planned = plan(job, width)
        forwards.append(len(planned.steps))
        return planned

    monkeypatch.setattr(literal, "plan", counting)
    for size in (3, 60):
        assert study.patch(model(), with_sets(size), "subject@1").attrs["engine_difference"] < 1e-4
    assert forwards == [12, 12]


@pytest.mark.parametrize("fault", ["total", "member"])
def test_a_fault_in_a_set_is_caught(model, monkeypatch, fault):
    score, predicting = Engine.score, prefixes.Tree.predicting

    def with_a_wrong_total(engine, jobs, method, float64=False):
        scores = score(engine, jobs, method, float64)
        return [[nudged(each, 0.01 * (method == "tree")) for each in of_job] for of_job in scores]

    def from_the_wrong_node(tree, prompt, candidate):
        *earlier, _ = predicting(tree, prompt, candidate)
        return [*earlier, earlier[-1]]

    if fault == "total":
        monkeypatch.setattr(Engine, "score", with_a_wrong_total)
    else:
        monkeypatch.setattr(prefixes.Tree, "predicting", from_the_wrong_node)
    with pytest.raises(study.Refusal, match="engines differ"):
        study.patch(model(), with_sets(20), "subject@1")


@pytest.mark.slow
def test_pythias_map_of_npz_passes_whichever_sample_is_drawn(monkeypatch):
    """Its attention scores reach 1e5, so that float32 moves a score by more than the tolerance."""
    across_engines, sample, largest = Checks.across_engines, crosscheck.sample, []

    def with_each_seed(checks, *batch):
        for seed in range(20):
            monkeypatch.setattr(
                crosscheck, "sample", lambda *given, s=seed, **named: sample(*given, **named | {"seed": s})
            )
            fresh = Checks(checks.engine, TOLERANCES)
            across_engines(fresh, *batch)
            largest.append(fresh.largest["engines"])
        return across_engines(checks, *batch)

    run = study.dev_gate("run", model="EleutherAI/pythia-70m", pairs=outside("causalgym/npz.csv"))
    monkeypatch.setattr(Checks, "across_engines", with_each_seed)
    study.map_sites(run)
    assert max(largest) > TOLERANCES["engines"]
