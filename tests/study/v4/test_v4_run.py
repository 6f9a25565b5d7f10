"""The gate, the ladder and confirmation, as the protocol and the results' contract describe them."""

import shutil
import weakref

import numpy as np
import pytest
import xarray as xr

from patchstudy.study.measure import controls
from patchstudy.study.measure import gate as gating
from patchstudy.traces.backends.local import Local
from patchstudy.traces.engine import Engine
from support import REHEARSAL, V4, events, load, ok, outside, reference, refused, rows, tiny, tiny_study, write

ITEM = ("family", "construction", "question", "reversal")
CONTRASTS = ["first_mention", "event_subject", "semantic_agent", "construction_interaction", "role_selective"]
FOUR_FAMILIES = "".join((V4 / "families.csv").read_text().splitlines(True)[:5])
KINDS = ["cross", "identity", "lexical", "random"]


def test_a_successful_run_has_288_baselines_and_768_interventions(confirmed):
    gate, result = load(confirmed, "development"), load(confirmed, "confirmation")
    assert gate["baseline_logp"].dims == ("model", *ITEM, "candidate")
    assert result["baseline_logp"].dims == (*ITEM, "condition", "candidate")
    assert result["patched_logp"].dims == (*ITEM, "direction", "kind", "candidate")
    assert (gate["baseline_logp"].size + result["baseline_logp"].size, result["patched_logp"].size) == (576, 1536)
    assert not set(gate["family"].values) & set(result["family"].values)
    assert result["family_effect"].dims == ("estimate", "contrast", "family")
    assert result["estimate"].values.tolist() == [*KINDS, "cross_minus_lexical", "cross_minus_random"]
    assert result["contrast"].values.tolist() == CONTRASTS
    assert (result.attrs["format_version"], result.attrs["layer"], result.attrs["evidence"]) == (1, 3, "confirmatory")
    assert "no evidence about language models" in result.attrs["deviations"]
    for dataset in (gate, result):
        assert dataset["baseline_logp"].dtype == np.float64
        assert all({"units", "long_name"} <= set(variable.attrs) for variable in dataset.data_vars.values())


def test_the_rehearsals_planted_effect_is_found_and_no_other(confirmed):
    mean = load(confirmed, "confirmation")["effect_mean"]
    np.testing.assert_allclose(mean.sel(estimate="cross"), [1, 0, 0, 0, 0], atol=0.1)
    assert (mean.sel(estimate="identity") == 0).all()
    assert sum(path.stat().st_size for path in REHEARSAL.glob("*.*")) < 2_000_000


def test_confirmation_agrees_with_hooks_on_the_shipped_materials(confirmed):
    result, hooked = load(confirmed, "confirmation"), reference.Hooked(REHEARSAL)
    families = {row["event"]: row for row in rows((V4 / "families.csv").read_text())}
    template = reference.v4_template((V4 / "demonstrations.txt").read_text().strip(), "passive_relative", "agent")
    for event in result["family"].values:
        cell = result.sel(family=event, construction="passive_relative", question="agent", reversal=1)
        assert reference.distance(cell, reference.v4_cell(hooked, families[event], template, 1)) < 1e-4


def test_a_failed_gate_has_96_baselines_and_a_next_step_and_blocks_confirmation(failed):
    assert load(failed, "development")["baseline_logp"].size == 2 * 96
    shown = ok("dev-gate", "--run", failed)
    assert "FAILED" in shown and "patchstudy explore" in shown
    assert "stay unseen" in refused("confirm", "--run", failed)
    assert [event["stage"] for event in events(failed, "started")] == ["development"]


def test_no_confirmation_family_reaches_the_model_before_confirm(monkeypatch, tiny_confirmed):
    texts, score = [], Engine.score

    def spy(self, jobs, method, **options):
        texts.extend(self.checkpoint.tokenizer.decode(query.prompt.tokens) for job in jobs for query in job.queries)
        return score(self, jobs, method, **options)

    monkeypatch.setattr(Engine, "score", spy)
    ok("dev-gate", "--study", tiny_study("study", 12), "--model", "rehearsal")
    assert "EXPLORATORY" in ok("explore")
    ok("map", "--region", "first")
    reached = {
        event
        for name in ("development", "confirmation")
        for event in load(tiny_confirmed, name)["family"].values
        if any(event in text for text in set(texts))
    }
    assert reached == set(load(tiny_confirmed, "development")["family"].values)
    assert "An earlier `explore`" in ok("confirm")
    assert load("runs/latest", "exploration").attrs["evidence"] == "exploratory"
    assert load("runs/latest", "confirmation").attrs["evidence"] == "confirmatory"


def test_the_ladder_frees_each_model_and_stops_at_the_first_pass(model, monkeypatch):
    loaded, start = [], Local.__init__

    def watch(self, module, checkpoint):
        assert all(earlier() is None for earlier in loaded)
        loaded.append(weakref.ref(module))
        start(self, module, checkpoint)

    monkeypatch.setattr(Local, "__init__", watch)
    ladder = "--model", model(), "--model", "rehearsal", "--model", model("gpt2")
    ok("dev-gate", "--run", "run", "--families", write("families.csv", FOUR_FAMILIES), *ladder)
    gate = load("run", "development")
    assert gate["model"].values.tolist() == [str(model()), "rehearsal"]
    assert gate["passed"].values.tolist() == [False, True]
    assert "passive_relative" in gate["construction"]
    ok("confirm", "--run", "run")
    assert load("run", "confirmation").attrs["model"] == "rehearsal"
    ok("audit", "run")


@pytest.mark.slow
def test_default_folders_follow_the_latest_gate_and_need_no_cleaning(model):
    tiny_study("study")
    ok("dev-gate", "--study", "study", "--model", "rehearsal")
    ok("dev-gate", "--study", "study", "--model", model())
    refused("confirm")
    ok("dev-gate", "--study", "study", "--model", "rehearsal")
    first = ok("confirm")
    assert ok("confirm") == first
    assert len(events("runs/latest", "started")) == 2


def test_near_ties_are_decided_by_the_literal_engine(model, monkeypatch):
    tiny_study("study", 12)
    monkeypatch.setattr(gating, "NEAR_TIE", 0.5)
    ok("dev-gate", "--study", "study", "--run", "tree", "--model", model())
    ok("dev-gate", "--study", "study", "--run", "literal", "--model", model(), "--engine", "literal")
    tree, literal = load("tree", "development"), load("literal", "development")
    assert (tree["rescored"] == (abs(literal["margin"]) <= 0.5)).all() and tree["rescored"].any()
    xr.testing.assert_equal(*(each["margin"].where(tree["rescored"]) for each in (tree, literal)))


def test_the_random_seed_is_the_protocols():
    # printf 'v4:assisted:0:clean_to_gap' | sha256sum
    assert f"{controls.random_seed('v4', 'assisted', 0, 'clean_to_gap'):016x}" == "b9483068eaad4dc6"


def test_the_authors_families_give_their_split():
    shown = ok("check", "--model", "rehearsal", "--families", outside("v4/families.csv"))
    development = [line.split()[1].strip(",") for line in shown.splitlines() if line.startswith("development:")]
    assert development == ["criticized", "escorted", "hired", "recognized", "telephoned", "welcomed"]


def test_check_marks_the_gap_and_the_site_without_weights(tmp_path):
    folder = shutil.copytree(REHEARSAL, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    shown = ok("check", "--model", folder)
    assert "[[,]]| the|<< " in shown and "GB free" in shown


@pytest.mark.parametrize(
    ("pattern", "words"),
    [(r" ?\w+,?|\W", "merges ','"), (r": the \w+| ?\w+|\W", "spans the join")],
    ids=["comma", "answer"],
)
def test_a_tokenizer_that_merges_is_refused_by_family_before_anything_is_frozen(tmp_path, pattern, words):
    families = rows((V4 / "families.csv").read_text())
    texts = [
        reference.v4_template((V4 / "demonstrations.txt").read_text(), construction, question)
        .replace("|", "")
        .format(**row | {"first": row[one], "second": row[other], "actor": row[actor]})
        + ending.format(row[one])
        for row in families
        for construction in reference.SENTENCES
        for question in reference.QUESTIONS
        for one, other, actor in [
            ("participant_a", "participant_b", "actor"),
            ("participant_b", "participant_a", "lexical_actor"),
        ]
        for ending in ("", " {0}. {0},")
    ]
    folder = tiny.save(tiny.build("llama"), tmp_path / "model", tiny.word_tokenizer(texts, pattern))
    message = refused("dev-gate", "--run", "run", "--model", folder)
    assert words in message and all(f"family {row['event']}" in message for row in families)
    assert not (tmp_path / "run").exists()
