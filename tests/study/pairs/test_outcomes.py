"""Outcomes, facts, other heads as a control, and generated text."""

import numpy as np
import pandas as pd
import pytest

from patchstudy import analysis, study
from patchstudy.analysis.spec.code import Code
from patchstudy.analysis.spec.outcomes import OwnOutcome
from patchstudy.study import Circuit, Hypothesis, Patch, Refusal, Study
from support import EQUAL_PAIRS, Page, graph, ok, reference, refused, rows, tiny, write
from support.mechanisms import Site
from support.questions import Edit, Question

ROWS = rows(EQUAL_PAIRS)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A model whose block 1 carries a noun's number to the logits, and pairs that it gets right."""
    folder = tmp_path_factory.mktemp("planted") / "model"
    _, table = tiny.planted(folder)
    return folder, rows(table)[:16]


def odds(logp, pair):
    own, other = ("base", "source") if pair["recipient"] == "base" else ("source", "base")
    return logp[pair["answer_tokens"][other][0]] - logp[pair["answer_tokens"][own][0]]


def toward_source(logp, pair):
    return logp[pair["answer_tokens"]["source"][0]] - logp[pair["answer_tokens"]["base"][0]]


def confirmed(model, table, tests, hypotheses=None, **keys):
    mine = Study(pairs=table, models=[str(model)], tests=tests, hypotheses=hypotheses or {}, **keys)
    return study.confirm(study.dev_gate(study=mine))


def test_a_function_that_computes_the_log_odds_gives_their_numbers(planted):
    model, table = planted
    ours, theirs = (study.patch(model, table, "end@1.0", outcome=each) for each in ("log_odds", odds))
    assert abs(ours["log_odds"]).max() > 0.1
    assert theirs["odds"].values == pytest.approx(ours["log_odds"].values, abs=1e-4)
    for name in ("effect_mean", "effect_low", "share_recovered"):
        assert theirs[name].values == pytest.approx(ours[name].values, abs=1e-4)
    assert theirs["effect_mean"].attrs["units"] == "units of odds"


def test_top1_counts_greedy_answers_and_its_accuracy_is_the_rate_of_ones(shallow_model):
    question = Question(reference.Hooked(shallow_model()))
    table = []
    for row in ROWS:  # each prompt's answer is the token that the model gives it
        base, source = (question.generate(row, each, [], 1)[0] for each in ("base", "source"))
        keys = {"base_answer_idx": base, "source_answer_idx": source if source != base else base + 1}
        table.append({key: row[key] for key in ("family", "base", "source")} | keys | {"idx_tokenizer": "llama"})
    edit = Edit([Site("prompt.all", 0)])
    found = study.patch(shallow_model(), table, Patch(**edit.keys(), outcome="top1"))
    expected = np.zeros((len(table), 2))
    for number, row in enumerate(table):
        for side, (recipient, donor) in enumerate([("base", "source"), ("source", "base")]):
            [token] = question.generate(row, recipient, [edit], 1)
            expected[number, side] = (token == row[f"{donor}_answer_idx"]) - (token == row[f"{recipient}_answer_idx"])
    assert {1, -1} <= set(found["patched_value"].values.ravel())
    assert found["patched_value"].sel(kind="cross").values.tolist() == expected.tolist()
    accuracy = found["interchange_accuracy"].sel(contrast="overall", estimate="cross").item()
    assert accuracy == (expected == 1).mean()


def test_a_fact_passes_the_gate_only_if_its_first_token_is_the_likeliest(shallow_model):
    question = Question(reference.Hooked(shallow_model()))
    likeliest = [question.generate(row, "base", [], 1)[0] for row in ROWS]
    table = [
        {
            "family": row["family"],
            "base": row["base"],
            "answer_idx": token + number % 2,
            "split": "dev",
            "idx_tokenizer": "llama",
        }
        for number, (row, token) in enumerate(zip(ROWS, likeliest, strict=True))
    ]
    run = study.dev_gate(model=shallow_model(), pairs=table)
    logp = question.forward(ROWS[1]["base"])[-1]
    margins = run["development"]["margin"].values.ravel()
    assert (margins > 0).tolist() == [True, False, True, False] and not run["development"]["passed"].item()
    assert margins[1] == pytest.approx((logp[likeliest[1] + 1] - logp.max()).item(), abs=1e-4)
    assert "no donor" in refused("explore", "--site", "end@1") and "audit passed" in ok("audit", run.path)


def test_no_bos_is_frozen_with_the_run(shallow_model):
    write("pairs.csv", EQUAL_PAIRS)
    ok("dev-gate", "--run", "run", "--pairs", "pairs.csv", "--model", shallow_model(), "--no-bos")
    found = study.explore("run", site="subject@1").patching
    row = ROWS[found["pair"].values[0]]
    expected = Question(reference.Hooked(shallow_model()), bos=False).effect(
        "log_odds", row, "base", Edit([Site("subject", 1)])
    )
    assert found["log_odds"].isel(pair=0, direction=0, kind=0).item() == pytest.approx(expected, abs=1e-4)
    assert "bos" in refused("dev-gate", "--run", "run", "--bos")
    assert "No BOS" in found.attrs["deviations"] and "audit passed" in ok("audit", "run")


@pytest.mark.parametrize("engine", ["tree", "literal"])
def test_generated_text_is_the_greedy_continuation_under_the_edit(shallow_model, engine):
    hooked, edit = reference.Hooked(shallow_model()), Edit([Site("everywhere", 1, "mlp")], "zero")
    given = Edit([Site("everywhere", 0, "head", 1)], "zero")
    test = Patch(**edit.keys(), given=Patch(**given.keys()), generate=4)
    found = study.patch(shallow_model(), ROWS[:2], test, engine=engine)["generated"].sel(direction="base_to_source")
    for number, row in enumerate(ROWS[:2]):
        for kind, edits in (("zero", [given, edit]), ("identity", [given])):
            expected = hooked.tokenizer.decode(Question(hooked).generate(row, "source", edits, 4))
            assert found.sel(pair=number, kind=kind).item().strip() == expected.strip()
    assert (found.sel(kind="zero") != found.sel(kind="identity")).any()


def test_the_control_of_other_heads_is_the_same_edit_of_one_that_neither_it_nor_a_given_edit_has(shallow_model):
    given = "zero:subject@1.3"
    found = study.patch(shallow_model(), ROWS, Patch("prompt.all@1.0", edit="mean", control="others", given=given))
    of_heads = {
        head: study.patch(shallow_model(), ROWS, Patch(f"prompt.all@1.{head}", edit="mean", given=given))["log_odds"]
        for head in (1, 2)
    }
    control = found["log_odds"].sel(kind="random")
    matches = [(abs(each.sel(kind="mean") - control) < 1e-5).all("direction").values for each in of_heads.values()]
    assert np.sum(matches, axis=0).tolist() == [1] * len(ROWS) and all(map(any, matches))


def test_with_too_few_other_heads_the_control_is_missing_and_no_hypothesis_may_need_it(planted):
    model, table = planted
    tests = {"most": Patch(["end@1.0", "end@1.1", "end@1.2"], control="others"), "one": Patch("end@1.0")}
    with pytest.raises(Refusal, match="needs a control"):
        confirmed(model, table, tests, {"h": Hypothesis(test="most", estimate="cross_minus_random", above=0)})
    run = confirmed(model, table, tests, {"h": Hypothesis(test="most", above=0)})
    most = run.tests["most"]
    assert most["effect_mean"].sel(estimate=["random", "cross_minus_random"]).isnull().all()
    assert run.verdicts["verdict"].item() == "supported" and "has 1 others" in most.attrs["no_control"]
    assert "It has no control" in Page(run.path).text and "audit passed" in ok("audit", run.path)


@pytest.mark.slow
def test_tests_with_different_outcomes_keep_their_own_units_and_verdicts(planted):
    model, table = planted
    tests = {name: Patch("end@1.0", outcome=name, generate=1) for name in ("log_odds", "probability", "top1", "kl")}
    tests["own"] = Patch("end@1.0", outcome=toward_source)
    hypotheses = {
        "probability": Hypothesis(test="probability", direction="positive"),
        "kl": Hypothesis(test="kl", above=1e-4),
        "both": Hypothesis(test="own", direction="positive", smallest_effect=100),
        "base": Hypothesis(test="own", direction="positive", condition="base"),
        "source": Hypothesis(test="own", direction="positive", condition="source"),
    }
    run = confirmed(model, table, tests, hypotheses)
    units = [each["effect_mean"].attrs["units"] for each in run.tests.values()]
    assert units == ["nats", "probability", "top-1 rate", "nats", "units of toward_source"]
    assert run.verdicts["verdict"].tolist() == ["supported", "supported", "inconclusive", "supported", "contradicted"]
    assert "opposite signs" in run.verdicts["reason"]["both"]
    in_base = run.tests["log_odds"]["log_odds"].sel(kind="cross", direction="source_to_base").mean().item()
    by_direction = run.tests["own"]["direction_effect_mean"].sel(contrast="overall", estimate="cross")
    assert by_direction.sel(direction="source_to_base").item() == pytest.approx(in_base, abs=1e-4)
    assert run.verdicts["mean"]["base"] == pytest.approx(in_base, abs=1e-4)

    assert "audit passed" in ok("audit", run.path) and "Greedy continuations" in Page(run.path).text
    ok("export", run.path)
    [long] = (run.path / "export").rglob("confirmation*long.csv")
    assert pd.read_csv(long).groupby("test")["effect"].count().nunique() == 1

    # A function that bears any of these results' names would take the place of that variable.
    for name in {*run.patching.variables, *run.patching.dims} - {"toward_source"}:
        assert OwnOutcome.of(Code("", "", b"", name)).name == f"own_{name}"


def test_runs_with_different_outcomes_are_not_combined(planted):
    model, table = planted
    runs = [
        study.explore(study.dev_gate(run=name, model=model, pairs=table), site="end@1.0", outcome=name)
        for name in ("kl", "probability")
    ]
    with pytest.raises(analysis.ResultError, match="different outcomes"):
        analysis.combine(runs)


@pytest.mark.parametrize(
    "tests, hypothesis, cause",
    [
        ({"a": {"outcome": "kl"}}, {"direction": "positive"}, "any edit raises"),
        ({"a": {"outcome": "kl"}}, {"estimate": "share_recovered", "above": 0.5}, "share"),
        ({"a": {"outcome": "kl"}, "b": {}}, {"test": "a", "minus": "b", "above": 0}, "different outcomes"),
        ({"a": {"outcome": odds, "edit": "zero"}}, {"estimate": "share_recovered", "above": 0.5}, "share"),
        ({"a": {"outcome": "top1", "subspace": "mean"}}, {"estimate": "selectivity", "above": 0}, "selectivity"),
    ],
)
def test_a_hypothesis_that_its_outcome_cannot_serve_is_refused(tests, hypothesis, cause):
    tests = {name: Patch("subject@1", **keys) for name, keys in tests.items()}
    with pytest.raises(Refusal, match=cause):
        Study(pairs=ROWS, tests=tests, hypotheses={"h": Hypothesis(**hypothesis)})


@pytest.mark.parametrize("outcome", ["probability", "kl"])
@pytest.mark.slow
def test_a_circuits_scores_and_margins_follow_its_outcome(outcome):
    tiny.save(tiny.build("llama", num_hidden_layers=2), "model")
    table = [row | {"base_answer": "a", "source_answer": "the", "split": "dev"} for row in ROWS[:2]]
    run = study.dev_gate(model="model", pairs=table)
    found = study.find_circuit(run, steps=2, outcome=outcome).circuit
    hooked = reference.Hooked("model")
    written_out, encode = graph.Graph(hooked), Question(hooked).encode
    answers = [hooked.tokenizer.encode(each, add_special_tokens=False)[0] for each in (" a", " the")]
    scores, empty = [], []
    for row in table:
        for order in (1, -1):
            recipient, donor = [encode(row["base"]), encode(row["source"])][::order]
            own, other = answers[::order]
            full = hooked.forward(recipient)[0][-1]

            def margin(logp, _, own=own, other=other, full=full):
                logp = logp[-1].double()
                return logp[own].exp() - logp[other].exp() if outcome == "probability" else full.exp() @ (logp - full)

            written_out.margin = margin
            scores.append(pd.Series(written_out.scores(recipient, donor, None, 2)))
            empty.append(margin(hooked.forward(donor)[0], None).item())
    expected = pd.concat(scores, axis=1).mean(axis=1)[found["edge"].values].to_numpy(float)
    assert found["edge_score"].values == pytest.approx(expected, abs=1e-3 * abs(expected).max())
    assert found["empty_margin"].values.ravel() == pytest.approx(empty, abs=1e-3 * np.abs(empty).max())
    tested = study.explore(run, site=Circuit(40, steps=2, outcome=outcome)).patching
    assert tested["circuit_margin"].attrs["units"] == found["edge_score"].attrs["units"]
    assert "audit passed" in ok("audit", run.path) and "Here" in Page(run.path).text
