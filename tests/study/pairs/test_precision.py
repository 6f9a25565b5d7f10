"""A study of minimal pairs that is frozen in bfloat16."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from patchstudy import study
from patchstudy.analysis.stats import hypotheses
from patchstudy.traces.engine import Engine
from patchstudy.traces.plans import tree
from support import MINIMAL_PAIRS, Page, append, edit, events, load, ok, pairs_study, refused, rows, small_study, tiny

MOVES = '\n[hypotheses.moves]\ncontrast = "{}"\ndirection = "positive"\n'
TWO = rows(MINIMAL_PAIRS)[:3:2]
BFLOAT16 = "--precision", "bfloat16"


def in_bfloat16(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager")


@pytest.fixture(scope="module")
def frozen(tmp_path_factory, model):
    """A confirmed run, whose study file names the precision."""
    root = tmp_path_factory.mktemp("frozen")
    file = pairs_study(root / "study") / "study.toml"
    edit(file, '# precision = "bfloat16"', 'precision = "BFloat16"')
    append(file, MOVES.format("difference"))
    ok("register", "--run", root / "run", "--study", file, "--model", model("gpt2"))
    ok("dev-gate", "--run", root / "run")
    ok("confirm", "--run", root / "run", "--site", "subject@2")
    return root / "run"


def test_it_confirms_and_every_account_of_it_states_the_precision_and_the_noise(frozen, tmp_path):
    attrs = load(frozen, "confirmation").attrs
    assert (attrs["evidence"], attrs["precision"]) == ("confirmatory", "bfloat16")
    assert "head and softmax in float32" in attrs["numerics"] and "frozen in bfloat16" in attrs["deviations"]
    assert [event["dtype"] for event in events(frozen, "observed")] == ["bfloat16"] * 2
    assert "audit passed" in ok("audit", frozen)
    assert "rounding alone moves one pair's effect" in Page(frozen).first
    registered = Path(frozen, "preregistration.md").read_text()
    assert "computed in bfloat16" in registered and "moved outward by rounding's noise" in registered
    ok("amend", frozen, "child", "--reason", "why")
    assert "GB in bfloat16" in ok("check", "--study", "child", "--model", attrs["model"])
    assert "The study file says bfloat16" in refused("check", "--study", "child", "--precision", "float32")
    assert "the choice precision removed" in refused("dev-gate", "--run", frozen, "--precision", "float32")


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "opt:350m"])
def test_the_blocks_run_in_bfloat16_and_all_that_follows_in_float32(model, name):
    row = rows(MINIMAL_PAIRS)[0]
    tokenizer, narrow, wide = tiny.rehearsal_tokenizer(), in_bfloat16(model(name)), in_bfloat16(model(name)).float()
    result = study.patch((narrow, tokenizer), [row], "subject@1", precision="bfloat16", engine="literal")
    tokens = torch.tensor([tokenizer.encode("The guard watched the poet surgeon")])
    last_block = next(path for path, _ in reversed([*narrow.named_modules()]) if path[-1].isdigit() and path[-2] == ".")
    kept = []
    narrow.get_submodule(last_block).register_forward_hook(lambda _, __, states: kept.append(states))
    wide.get_submodule(last_block).register_forward_hook(lambda *_: kept[0].float())
    rounded, expected = (each(tokens).logits[0, -2].double().log_softmax(-1) for each in (narrow, wide))
    found = result["baseline_logp"].sel(condition="base", candidate="base").item()
    assert found == pytest.approx(expected[tokens[0, -1]].item(), abs=1e-4) and abs(rounded - expected).max() > 1e-3


@pytest.mark.slow
def test_a_device_map_keeps_the_head_in_float32(model):
    placements = {}, {"device_map": "auto", "max_memory": "cpu=120KB"}
    plain, spread = (study.patch(str(model()), TWO, "subject@1", precision="bfloat16", **each) for each in placements)
    assert (
        "disk" in spread.attrs["deviations"]
        and "head and softmax in float32, eager attention, no Hub" in spread.attrs["numerics"]
    )
    assert abs(plain["patched_logp"] - spread["patched_logp"]).max() < 1e-4


def test_a_change_that_is_small_beside_its_state_loses_no_result(tmp_path):
    module = tiny.build("llama")
    module.model.embed_tokens.weight.data *= 400
    result = study.patch(str(tiny.save(module, tmp_path / "model")), rows(MINIMAL_PAIRS), "end@0", precision="bfloat16")
    np.testing.assert_allclose(*(result["patch_norm"].sel(kind=kind) for kind in ("cross", "random")), rtol=1e-3)


@pytest.mark.parametrize("is_rounding", [True, False])
def test_an_identity_patch_past_its_tolerance_is_tested_in_float64(model, monkeypatch, is_rounding):
    score = Engine.score

    def moved(engine, jobs, method, float64=False):
        def move(query, each):
            step = query.is_identity * (0.01 if float64 else 5) * (not (float64 and is_rounding))
            return replace(each, candidates={k: [v[0] + step, *v[1:]] for k, v in each.candidates.items()})

        return [
            [*map(move, job.queries, each)]
            for job, each in zip(jobs, score(engine, jobs, method, float64), strict=True)
        ]

    monkeypatch.setattr(Engine, "score", moved)
    with nullcontext() if is_rounding else pytest.raises(study.Refusal, match="this is not rounding"):
        result = study.patch(str(model()), TWO, "subject@1", precision="bfloat16")
        assert "Rounding alone takes identity_error to 5" in result.attrs["deviations"]


def test_the_noise_is_about_what_separates_bfloat16_from_float32_on_the_same_weights(model, tmp_path):
    folder = str(tiny.save(in_bfloat16(model()), tmp_path / "rounded"))
    table = rows(MINIMAL_PAIRS)
    narrow, wide = (study.patch(folder, table, "subject@1", precision=each) for each in ("bfloat16", "float32"))
    error = np.sqrt(((narrow["log_odds"] - wide["log_odds"]).sel(kind=["cross", "random"]) ** 2).mean()).item()
    assert error / 2 < narrow.attrs["rounding_noise"] < 3 * error and "rounding_noise" not in wide.attrs


def test_no_verdict_rests_on_a_difference_below_the_noise(frozen):
    result = load(frozen, "confirmation")
    noise = result.attrs["rounding_noise"]

    def verdict(size, smallest=np.nan, **attrs):
        effects = 0 * result["family_effect"] + size
        changed = result.assign(family_effect=effects, smallest_effect=("hypothesis", [smallest]))
        return hypotheses.verdicts(changed.assign_attrs(attrs))["verdict"].item()

    # The contrast is a difference, and so has twice one effect's noise.
    assert [verdict(times * noise) for times in (1.9, -1.9, 2.1)] == ["inconclusive", "inconclusive", "supported"]
    assert [verdict(0, times * noise) for times in (1.9, 2.1)] == ["inconclusive", "equivalent to zero"]
    assert verdict(1.9 * noise, rounding_noise=0) == "supported"


@pytest.mark.slow
def test_the_cross_check_is_set_from_the_noise_and_a_planted_fault_trips_it(model, monkeypatch):
    flags = "--study", pairs_study(), "--model", model("gemma3_text"), *BFLOAT16
    ok("dev-gate", "--run", "run", *flags)
    attrs = load("run", "development").attrs
    limit = attrs["tolerance_engines"]
    assert attrs["rounding_noise"] < limit < 0.5
    score, plan = Engine.score, tree.plan

    def nudged(engine, jobs, method, float64=False):
        def nudge(each):
            return replace(each, candidates={k: [v[0] + 1.5 * limit, *v[1:]] for k, v in each.candidates.items()})

        return [[*map(nudge, each)] if method == "tree" else each for each in score(engine, jobs, method, float64)]

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "score", nudged)
        assert "this is not rounding" in refused("dev-gate", "--run", "nudged", *flags)
    monkeypatch.setattr(tree, "plan", lambda job, width, windows, *_: plan(job, width, dict.fromkeys(windows, 2)))
    assert "engines differ" in refused("dev-gate", "--run", "masked", *flags)


def test_a_precision_that_was_not_frozen_does_not_confirm(model):
    tokenizer = tiny.rehearsal_tokenizer()
    narrow = study.load_model(in_bfloat16(model()), tokenizer)
    folder = pairs_study()
    with pytest.raises(study.Refusal, match=r"runs in bfloat16, not float32.*--precision bfloat16"):
        study.dev_gate("unfrozen", study=folder, model=narrow)
    wide = study.load_model(in_bfloat16(model()).float(), tokenizer)
    del narrow
    with pytest.raises(study.Refusal, match="runs in float32, not bfloat16"):
        study.dev_gate("wider", study=folder, model=wide, precision="bfloat16", allow_reduced_precision=True)
    assert "runs in float32, as its protocol says" in refused("check", "--model", "rehearsal", *BFLOAT16)
    edit(f"{small_study('v4')}/study.toml", "time_limit_minutes", 'precision = "bfloat16"\ntime_limit_minutes')
    assert "precision is not a setting" in refused("check", "--study", "v4", "--model", "rehearsal")


@pytest.mark.slow
def test_a_look_in_bfloat16_counts_against_a_confirmation_in_float32(model):
    folder = pairs_study()
    study.patch((in_bfloat16(model()), tiny.rehearsal_tokenizer()), rows(MINIMAL_PAIRS), "end@1", precision="bfloat16")
    ok("dev-gate", "--run", "run", "--study", folder, "--model", model())
    ok("confirm", "--run", "run", "--site", "subject@2")
    assert load("run", "confirmation").attrs["evidence"] == "exploratory"


@pytest.mark.slow
def test_maps_and_subspaces_work_too(model):
    ok("dev-gate", "--run", "run", "--study", pairs_study(), "--model", model(), *BFLOAT16)
    assert "rounding alone" in ok("map", "--run", "run", "--component", "head", "--region", "subject", "--controls")
    ok("explore", "--run", "run", "--site", "subject@1", "--subspace", "mean")
    ok("confirm", "--run", "run", "--site", "subject@1", "--subspace", "das")
    assert load("run", "confirmation").attrs["evidence"] == "confirmatory" and "audit passed" in ok("audit", "run")
