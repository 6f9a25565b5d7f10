"""Given edits, noise and restoration: their identities, and what maps, paths and verdicts make of them."""

import numpy as np
import pytest

from patchstudy import study
from patchstudy.analysis.pairs import verify
from patchstudy.study import Hypothesis, Patch, Refusal, Study
from support import EQUAL_PAIRS, Page, graph, ok, reference, rows
from support.mechanisms import OTHER, Site
from support.questions import Edit, Question

ROWS = rows(EQUAL_PAIRS)
FACTS = [{"family": row["family"], "base": row["base"], "answer": row["source_answer"]} for row in ROWS]
NOISE = "noise:subject.all@embedding"


def with_splits(table):
    return [row | {"split": "train" if number > 1 else "dev"} for number, row in enumerate(table)]


@pytest.mark.parametrize("table", [ROWS, FACTS], ids=["pairs", "facts"])
@pytest.mark.parametrize("site", ["subject.all@embedding", "everywhere@1.mlp"])
def test_restoring_all_that_noise_touched_undoes_it(shallow_model, table, site):
    found = study.patch(shallow_model(), table, Patch(site, edit="restore", given=f"noise:{site}"))
    unedited = found["unedited_logp"].values
    assert abs(found["baseline_logp"].values - unedited).max() > 0.05
    assert found["patched_logp"].sel(kind="restore").values == pytest.approx(unedited, abs=1e-4)
    assert found["share_recovered"].sel(contrast="overall", estimate="cross").item() == pytest.approx(1, abs=1e-3)
    assert found.attrs["share_of"] == "given"


@pytest.mark.parametrize("edit", ["swap", "mean"])
def test_a_given_edit_that_changes_nothing_leaves_every_number(shallow_model, edit):
    plain = study.patch(shallow_model(), ROWS, Patch("subject@1", edit=edit))
    nothing = [Patch("prompt.all@0", edit="steer", vector=np.ones(32), dose=0), Patch("end@2.1", edit=lambda t, _: t)]
    given = study.patch(shallow_model(), ROWS, Patch("subject@1", edit=edit, given=nothing))
    for name, values in plain.data_vars.items():
        if values.dtype.kind == "f":
            assert given[name].values == pytest.approx(values.values, abs=2e-4, rel=1e-3, nan_ok=True), name


@pytest.mark.parametrize("outcome", ["probability", "kl"])
@pytest.mark.slow
def test_a_causal_trace_agrees_with_hooks_and_marks_what_is_foregone(shallow_model, outcome):
    table = with_splits(FACTS)
    run = study.dev_gate(model=shallow_model(), pairs=table)
    found = study.map_sites(run, tokens=True, given=NOISE, edit="restore", outcome=outcome).map
    noise = Edit([Site("subject.all", 0, "embedding")], "noise", 3)
    question = Question(reference.Hooked(shallow_model()), table[2:], [noise])
    regions = found["region"].values[found["site_position"].sel(pair=0, condition="base") >= 0]
    for region in regions:
        for layer in (0, 2):
            expected = question.effect(outcome, table[0], "base", Edit([Site(region, layer)], "restore"))
            ours = found[outcome].sel(pair=0, region=region, layer=layer).item()
            assert ours == pytest.approx(expected, rel=2e-3, abs=1e-5 if outcome == "kl" else 1e-9)
    assert found["foregone"].sel(region="-1", layer=3) == "undone"
    assert found["share_recovered"].isnull().all() == (outcome == "kl")
    assert "audit passed" in ok("audit", run.path)
    assert "given noise" in Page(run.path).text


def test_a_swap_before_the_prompts_differ_is_made_once_noise_parts_them(shallow_model):
    table = with_splits([{key: text.replace("The ", "{first:The} ") for key, text in row.items()} for row in ROWS])
    run = study.dev_gate(model=shallow_model(), pairs=table)
    found = study.map_sites(run, region="first", given="noise:first@embedding").map
    noise = Edit([Site("first", 0, "embedding")], "noise", 3)
    question = Question(reference.Hooked(shallow_model()), table[2:], [noise])
    expected = question.effect("log_odds", table[0], "base", Edit([Site("first", 0)]))
    assert abs(expected) > 1e-3
    assert found["log_odds"].isel(pair=0, direction=0, layer=0).item() == pytest.approx(expected, abs=1e-4)
    assert found["foregone"].sel(layer=0).item() == "open"


def test_a_screen_estimates_under_the_given_edits(shallow_model):
    run = study.dev_gate(model=shallow_model(), pairs=with_splits(ROWS))
    nudge = {"region": "subject", "edit": "steer", "vector": np.arange(32) / 32, "dose": 0.01}
    given = ["zero:subject@0.mlp", "zero:end@2.1", NOISE]
    estimated = study.map_sites(run, screen=1, given=given, **nudge).map["estimated_log_odds"].values
    exact, without = (study.map_sites(run, given=each, **nudge).map["log_odds"].values for each in (given, None))
    assert estimated == pytest.approx(exact, abs=0.05 * abs(exact).max())
    assert abs(without - exact).max() > 0.5 * abs(exact).max()


@pytest.mark.parametrize("name", ["gpt2", "gemma3", "gpt_neox"])
@pytest.mark.parametrize("engine", ["tree", "literal"])
@pytest.mark.slow
def test_a_path_from_the_last_mlp_is_its_patch_under_any_given_edits(model, name, engine):
    """That MLP has no other receiver."""
    last = len(reference.Hooked(model(name)).blocks) - 1
    given = ["mean:end@1.2", "zero:everywhere@0.mlp", NOISE, "swap:subject@2.1"]
    test = Patch(f"end@{last}.mlp", given=given, outcome="kl_to_donor")
    whole, path = (study.patch(model(name), ROWS, each, engine=engine) for each in (test, test.replace(to="logits")))
    assert abs(whole["kl_to_donor"]).max() > 1e-3
    for variable in ("patched_logp", "kl_to_donor"):
        assert path[variable].values == pytest.approx(whole[variable].values, abs=1e-4)


def test_a_path_under_a_given_ablation_agrees_with_the_written_out_graph(model):
    hooked, row = reference.Hooked(model()), ROWS[0] | {"base_answer": "a", "source_answer": "the"}
    found = study.patch(model(), [row], Patch("prompt.all@0.1", to="2.0.v", given="zero:prompt.all@1.mlp"))
    written_out, tokens = graph.Graph(hooked), {each: Question(hooked).encode(row[each]) for each in OTHER}
    with reference.hook(hooked, Site("", 1, "mlp"), lambda states: states[1:].zero_()):
        (_, own, _), (_, donor, _) = (written_out.run(tokens[each]) for each in ("base", "source"))
        logp = written_out.path(tokens["base"], donor["a0.h1"] - own["a0.h1"], "a0.h1", ["a2.h0<v>"])
    [answer] = hooked.tokenizer.encode(" the", add_special_tokens=False)
    ours = found["patched_logp"].sel(pair=0, direction="source_to_base", candidate="source")
    assert ours.sel(kind="cross").item() == pytest.approx(logp[-1, answer].item(), abs=1e-4)
    assert abs(ours.sel(kind="cross") - ours.sel(kind="identity")) > 3e-4


def confirmed(model, tests, hypotheses, table=ROWS):
    mine = Study(pairs=table, models=[str(model)], tests=tests, hypotheses=hypotheses, gate={"fraction": 0.01})
    return study.confirm(study.dev_gate(study=mine))


def test_a_baseline_hypothesis_is_of_the_unedited_prompts_whatever_the_first_test_is_given(shallow_model):
    tests = {"first": Patch("end@1", given="zero:subject.all@0"), "second": Patch("subject@1")}
    run = confirmed(shallow_model(), tests, {"does": Hypothesis(estimate="baseline", direction="positive")})
    first, second = run.tests.values()
    assert abs(first["baseline_logp"] - second["baseline_logp"]).max() > 0.01
    assert run.verdicts["mean"].item() == pytest.approx(second["margin"].mean().item(), abs=1e-4)
    assert "audit passed" in ok("audit", run.path)


@pytest.mark.parametrize(
    "test, cause",
    [
        (Patch("subject.all@embedding", edit="restore", given=NOISE), "undoes the given edits"),
        (Patch("end@3", edit="restore", given=NOISE), "undoes the given edits"),
        (Patch("prompt.all@1", edit="restore", given=NOISE), "undoes the given edits"),
        (Patch("subject.all@embedding", given="zero:end@2.1"), "gives the donor's answer"),
        (Patch("end@1", given="zero:subject.all@embedding"), "leave no difference"),
        (Patch("subject@0", edit="restore", given="noise:subject@2"), "no given edit comes before it"),
        (Patch("end@1.1", given="zero:prompt.all@1.1"), "ablated it already"),
        (Patch("end@1", edit="restore"), "nothing to restore"),
        (Patch("everywhere@1"), "cannot be swapped"),
        (Patch("end@1", given=["zero:subject@0", "mean:subject.all@0"]), "one token"),
        (Patch("end@1.1", to="logits", given="zero:subject@0"), "heads, MLPs or the embedding"),
    ],
)
def test_a_test_that_could_not_fail_or_has_no_meaning_is_refused(shallow_model, test, cause):
    with pytest.raises(Refusal, match=cause):
        confirmed(shallow_model(), {"one": test}, {})


def test_a_given_edit_lets_kl_fall_only_if_it_can_move_the_answer(shallow_model):
    rises = {"rises": Hypothesis(direction="positive")}
    with pytest.raises(Refusal, match="given edits are idle"):
        confirmed(shallow_model(), {"one": Patch("subject@1", outcome="kl", given="zero:subject@3")}, rises)
    late_noise = Patch("subject.all@embedding", outcome="kl", given="noise:subject@1")  # so the swap is not foregone
    assert len(confirmed(shallow_model(), {"one": late_noise}, rises).verdicts) == 1


def test_runs_that_differ_in_their_given_edits_are_not_compared(shallow_model):
    runs = [study.dev_gate(run=name, model=shallow_model(), pairs=ROWS) for name in ("one", "other")]
    for run, given in zip(runs, (None, "zero:end@2.1"), strict=True):
        study.explore(run, site="subject@1", given=given)
    with pytest.raises(Refusal, match="given zero ablation"):
        study.compare(["one", "other"])


def test_the_audit_recomputes_a_baselines_value(shallow_model):
    found = study.patch(shallow_model(), ROWS, Patch("end@1", given="zero:subject@0", outcome="probability"))
    assert not verify.patching(found)
    wrong = found.assign(baseline_value=found["baseline_value"] + 1e-6)
    assert any("baseline_value differs" in problem for problem in verify.patching(wrong))
