"""The Python API, as a notebook uses it."""

import copy
import gc
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import xarray as xr

from patchstudy import analysis, study
from patchstudy.analysis import figures
from patchstudy.traces.backends.local import Local
from support import PAIRS, REHEARSAL, edit, fail_on_call, load, outcomes, refused, small_study, write


@pytest.fixture(autouse=True)
def no_model_stays_loaded():
    yield
    gc.collect()


def test_every_public_name_has_a_docstring_for_the_manual():
    names = [getattr(module, name) for module in (study, analysis, figures) for name in module.__all__]
    assert [each for each in names if not each.__doc__] == []


@pytest.mark.slow
def test_a_loaded_model_serves_every_stage_and_gives_the_commands_numbers(confirmed, monkeypatch, capsys):
    loads = fail_on_call(monkeypatch, Local, "load", [], None)
    model = study.load_model("rehearsal")
    run = study.confirm(study.dev_gate(run="run", model=model))
    assert isinstance(run, analysis.Run) and (run.state, run.current) == (
        "gate passed, confirmation finished",
        "confirmation",
    )
    xr.testing.assert_equal(run.patching, load(confirmed, "confirmation"))
    assert run.patching.attrs["deviations"].startswith(load(confirmed, "confirmation").attrs["deviations"])
    first, second = (study.run_surprisal("s", model=model, items=write("i.csv", PAIRS), patch=n) for n in (1, [2, 3]))
    assert (first.current, second.current, study.run_surprisal("s", patch=1).current) == (
        "patches",
        "patches-2",
        "patches",
    )
    assert "audit passed" in str(study.audit(run)) and "align" in str(study.check(run))
    assert len(loads) == 1 and capsys.readouterr().out == ""
    del model
    study.explore(run)
    assert len(loads) == 2


def transformers_model(**options):
    module = transformers.AutoModelForCausalLM.from_pretrained(REHEARSAL, attn_implementation="sdpa", **options)
    return module.train(), transformers.AutoTokenizer.from_pretrained(REHEARSAL)


def test_a_users_model_is_shared_and_left_as_it_was(confirmed):
    module, tokenizer = transformers_model()
    before = {name: set(vars(child)) for name, child in module.named_modules()}
    loaded = study.load_model(module, tokenizer)
    run = study.confirm(study.dev_gate("run", model=loaded))
    xr.testing.assert_equal(run.patching, load(confirmed, "confirmation"))
    assert run.patching.attrs["model"] == "rehearsal (in memory)" and "dry run" in run.patching.attrs["deviations"]
    assert module.training and module.config._attn_implementation == "sdpa" and module.lm_head.weight.requires_grad
    assert {name: set(vars(child)) for name, child in module.named_modules()} == before
    assert loaded.backend.module.lm_head.weight.data_ptr() == module.lm_head.weight.data_ptr()

    twin = copy.deepcopy(module)
    module.model.layers[2].mlp.up_proj.weight.data.neg_()
    with pytest.raises(study.Refusal, match="has changed since load_model"):
        study.explore(run)
    with pytest.raises(study.Refusal, match="was frozen, which is not"):
        study.explore(run, model=(module, tokenizer))
    del loaded
    gc.collect()
    assert "runs only in Python" in refused("explore", "--run", "run")
    assert study.explore(run, model=(twin, tokenizer)).current == "exploration"


def test_a_users_model_is_refused_with_hooks_or_below_float32():
    with pytest.raises(study.Refusal, match=r"runs in bfloat16.*dtype=torch\.float32"):
        study.dev_gate("run", model=transformers_model(dtype=torch.bfloat16))
    module, tokenizer = transformers_model()
    module(torch.tensor([[2, 5]]), output_hidden_states=True)  # which leaves transformers' hooks behind
    study.load_model(module, tokenizer)
    module.model.layers[1].register_forward_hook(lambda *_: None)
    with pytest.raises(study.Refusal, match=r"a hook at model\.layers\.1"):
        study.load_model(module, tokenizer)


@pytest.mark.slow
def test_stages_and_the_time_limit_work_off_the_main_thread(confirmed):
    folder = study.init("study")
    edit(folder / "study.toml", "time_limit_minutes = 30", "time_limit_minutes = 0.00001")
    model = study.load_model("rehearsal")
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda name: study.confirm(study.dev_gate(name, model=model)), "ab"))
        late = pool.submit(study.dev_gate, "late", model=model, study=folder).exception()
    for run in runs:
        xr.testing.assert_equal(run.patching, load(confirmed, "confirmation"))
    assert isinstance(late, study.Refusal) and "time limit" in str(late) and outcomes("late") == ["time limit"]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: study.dev_gate(model="./absent"), "no config.json"),
        (lambda: study.dev_gate(model="rehearsal", batchsize=2), "batchsize"),
        (lambda: study.dev_gate(model="rehearsal", batch_size=0), "batch_size = 0"),
        (lambda: study.dev_gate(model="rehearsal", engine="fast"), "'tree' or 'literal'"),
        (lambda: study.dev_gate(model=3), "model= takes"),
        (lambda: study.run_surprisal(model="rehearsal", items="i.csv", patch=-1), "patch = -1"),
        (lambda: study.run_surprisal(model="rehearsal"), "No items are named"),
        (lambda: study.confirm("absent"), "no run folder"),
        (lambda: study.load_model(transformers_model()[0]), "needs its tokenizer"),
        (lambda: study.init(write("file", "") / "study"), "Check the path"),
    ],
)
def test_every_known_failure_is_a_refusal(call, words):
    with pytest.raises(study.Refusal, match=re.escape(words)):
        call()
    assert not Path("runs").exists()


def test_help_imports_no_heavy_library():
    program = """
import sys
from patchstudy.study.cli import app
app(["dev-gate", "--help"], standalone_mode=False)
assert not {"torch", "transformers", "nnsight", "xarray", "pandas", "numpy"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "--batch-size" in done.stdout, done.stderr


def test_tidy_gives_each_cell_its_labels_and_the_recipients_text(confirmed, addressed):
    result = load(confirmed, "confirmation")
    table = analysis.tidy(result, "patched_logp")
    assert len(table) == result["patched_logp"].size and set(table["evidence"]) == {"confirmatory"}
    for row in table.sample(40, random_state=0).to_dict("records"):
        assert result["patched_logp"].sel({dim: row[dim] for dim in result["patched_logp"].dims}) == row["patched_logp"]
        assert row["family"] in row["prompt"] and ("," in row["prompt"]) == (row["direction"] == "gap_to_clean")
    assert len(analysis.tidy(result, "effect_mean", "effect_low", "effect_high")) == 30
    for dataset in (load(confirmed, "development"), load(addressed, "address")):
        assert all(len(analysis.tidy(dataset, name)) == values.size for name, values in dataset.data_vars.items())
    one_way = analysis.tidy(result.sel(direction="clean_to_gap"), "patched_logp")
    assert not one_way["prompt"].str.contains(",").any()
    assert "prompt" not in analysis.tidy(result.sel(condition=["clean"]), "patched_logp")
    for names in (["absent"], [["patched_logp"]], ["patched_logp", "effect_mean"], []):
        with pytest.raises(analysis.ResultError):
            analysis.tidy(result, *names)


def test_combine_keeps_each_runs_stamp_and_invents_no_cell(confirmed, failed):
    runs = [analysis.open_run(confirmed), study.explore(failed)]
    both = analysis.combine([confirmed, runs[1]])
    both.to_netcdf("both.nc")
    xr.testing.assert_identical(xr.load_dataset("both.nc"), both)
    assert both["run"].values.tolist() == ["confirmed", "failed"]
    assert both["evidence"].values.tolist() == ["confirmatory", "exploratory"] and "evidence" not in both.attrs
    assert both["layer"].values.tolist() == [3, 5]
    for name, run in zip(both["run"].values, runs, strict=True):
        scores = both["patched_logp"].sel(run=name).dropna("family")
        np.testing.assert_array_equal(scores, run.patching["patched_logp"])
        assert scores["model"] == run.patching.attrs["model"]
    table = analysis.tidy(both, "effect_mean")
    assert table.groupby("run")["evidence"].unique().tolist() == [["confirmatory"], ["exploratory"]]
    gates = analysis.combine(runs, "development")
    np.testing.assert_array_equal(gates["passed"], [[1, np.nan], [np.nan, 0]])
    with pytest.raises(analysis.ResultError, match="different types"):
        analysis.combine([confirmed, study.run_surprisal("s", model="rehearsal", items=write("i.csv", PAIRS))])


def test_combine_takes_studies_of_different_shapes_in_any_order():
    edit(f"{small_study('draws')}/study.toml", "random_directions = 1", "random_directions = 2")
    for name in ("draws", small_study("passive", "passive")):
        study.explore(study.dev_gate(f"runs/{name}", study=name, model="rehearsal"))
    for runs in (sorted(Path("runs").glob("[!.]*")), ["runs/passive", "runs/draws"]):
        both = analysis.combine(runs)
        assert both.sizes["run"] == 2 and both["random_logp"].sel(run="passive").isnull().all()
        assert both["answer_sign"].sel(run="passive", construction="passive", question="agent") == -1
