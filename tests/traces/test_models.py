"""A model that is not what it claims is refused by name, and rounding is told from a fault."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from patchstudy import study
from patchstudy.traces.engine import Engine
from patchstudy.traces.errors import EngineError
from patchstudy.traces.job.prompts import Prompt
from patchstudy.traces.job.queries import Job, Query
from patchstudy.traces.job.reads import Candidate
from patchstudy.traces.models import weights
from patchstudy.traces.models.source import Source
from patchstudy.traces.plans import tree
from support import (
    PAIRS,
    Page,
    edit,
    engine_for,
    events,
    invoke,
    load,
    ok,
    outcomes,
    pairs_study,
    reference,
    refused,
    rows,
    small_study,
    tiny,
    write,
)

BERT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def saved(name, **settings):
    config = transformers.AutoConfig.for_model(name, vocab_size=len(tiny.rehearsal_tokenizer()), **settings)
    return tiny.save(transformers.AutoModelForCausalLM.from_config(config), Path("model").resolve())


def changed(source, **settings):
    folder = shutil.copytree(source, Path("model").resolve())
    write(folder / "config.json", json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return folder


def with_adapter(source, alone):
    write(changed(source) / "adapter_config.json", '{"peft_type": "LORA"}')
    if alone:
        Path("model/config.json").unlink()


def with_slow_tokenizer(source):
    changed(source)
    for path in Path("model").glob("tokenizer*"):
        path.unlink()
    transformers.ByT5Tokenizer().save_pretrained("model")


FAULTS = {
    "masked language model": lambda _: saved("bert", **BERT),
    "counts positions from elsewhere": lambda _: saved("roberta", is_decoder=True, **BERT),
    "is not causal": lambda model: changed(model("gemma3_text"), use_bidirectional_attention=True),
    "quantised checkpoint": lambda model: changed(model(), quantization_config={"quant_method": "unknown"}),
    "leaves unused, such as model.layers.7": lambda model: changed(model(), num_hidden_layers=7),
    "needs code of its own": lambda model: changed(model(), model_type="mine", auto_map={"AutoConfig": "mine.Config"}),
    "holds an adapter": lambda model: with_adapter(model(), alone=False),
    "merge_and_unload": lambda model: with_adapter(model(), alone=True),
    "slow tokenizer": lambda model: with_slow_tokenizer(model()),
    "If a file is damaged": lambda model: write(changed(model()) / "model.safetensors", "cut"),
}


@pytest.mark.parametrize("words", FAULTS)
def test_each_way_of_loading_refuses_a_model_by_its_fault(model, words):
    FAULTS[words](model)
    assert words in refused("dev-gate", "--study", small_study("study"), "--model", "model")
    assert words in refused("surprisal", "--items", write("items.csv", PAIRS), "--model", "model")
    assert words in refused("address", "--model", "model")
    with pytest.raises(study.Refusal, match=words):
        study.load_model("model")
    assert not list(Path().glob("runs/*/parts"))


def test_memory_that_runs_out_while_loading(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes")

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", fail)
    assert "Memory ran out while" in refused(
        "dev-gate", "--run", "run", "--study", small_study("s"), "--model", "rehearsal"
    )
    assert outcomes("run") == ["out of memory"]


def test_bin_weights_are_downloaded_ahead_and_a_cut_download_is_named(monkeypatch):
    from huggingface_hub.errors import RemoteEntryNotFoundError

    class Absent(RemoteEntryNotFoundError):
        __init__ = Exception.__init__

    asked, failures = [], [Exception("peer closed connection")]

    def download(name, file, revision):
        asked.append(file)
        if file != "pytorch_model.bin":
            raise Absent
        if failures:
            raise failures.pop()

    monkeypatch.setattr(weights, "hf_hub_download", download)
    with pytest.raises(EngineError, match=r"was cut short.*peer closed"):
        weights.download(Source("lab/old", "a" * 40), print)
    weights.download(Source("lab/old", "a" * 40), print)
    assert asked[-1] == "pytorch_model.bin"


def test_the_tf32_probe_copes_with_a_large_bias_in_the_head(tmp_path):
    module = tiny.build("phi")
    module.lm_head.bias.data += 500
    ok("dev-gate", "--run", "run", "--study", small_study("study"), "--model", tiny.save(module, tmp_path / "model"))
    assert events("run", "observed")[0]["true_float32"]


@pytest.fixture
def coarse(tmp_path):
    """Like Pythia-70M, its logits lie far from zero, where float32 is coarse."""
    module = tiny.build("gpt_neox")
    module.gpt_neox.final_layer_norm.bias.data += 30
    module.get_output_embeddings().weight.data += 30
    return "--run", "run", "--study", small_study("study"), "--model", tiny.save(module, tmp_path / "model")


def test_rounding_past_a_tolerance_is_measured_and_recorded(coarse):
    shown = ok("dev-gate", *coarse)
    attrs = load("run", "development").attrs
    assert attrs["engine_difference"] > attrs["tolerance_engines"] == 1e-3 and attrs["engine_difference_float64"] < 1e-8
    assert "Rounding alone takes engine_difference" in shown and "audit passed" in ok("audit", "run")


def test_a_fault_no_larger_than_rounding_is_still_refused(coarse, monkeypatch):
    score = Engine.score

    def nudged(engine, jobs, method, float64=False):
        def nudge(each):
            return replace(each, candidates={k: [v[0] + 2e-3, *v[1:]] for k, v in each.candidates.items()})

        return [[*map(nudge, each)] if method == "tree" else each for each in score(engine, jobs, method, float64)]

    monkeypatch.setattr(Engine, "score", nudged)
    assert "this is not rounding" in refused("dev-gate", *coarse)


def test_a_fault_that_only_a_whole_batch_shows_is_not_taken_for_rounding(model, monkeypatch):
    plan = tree.plan

    def faulty(job, width, windows, *_):
        return plan(job, width, dict.fromkeys(windows) if len(job.queries) > 3 else windows)

    monkeypatch.setattr(tree, "plan", faulty)
    assert "this is not rounding" in refused("dev-gate", "--study", small_study("s"), "--model", model("gemma3_text"))


def test_routed_experts_pass_the_causal_prefix_assertion_in_float64(tmp_path):
    edit(f"{small_study('study')}/study.toml", "causal_prefix = 1e-5", "causal_prefix = 1e-10")
    edit("study/families.csv", "surgeon", "chief zoologist")
    folder = tiny.save(
        tiny.build("mixtral", hidden_size=256, num_local_experts=32, num_hidden_layers=2), tmp_path / "moe"
    )
    ok("dev-gate", "--run", "run", "--study", "study", "--model", folder, "--engine", "literal")
    attrs = load("run", "development").attrs
    assert attrs["causal_prefix_error"] > 1e-10 > attrs["causal_prefix_error_float64"]


@pytest.mark.parametrize("name", tiny.LITERAL)
def test_what_cannot_be_a_tree_runs_literally_and_shows_its_checks(model, name):
    shown = ok("surprisal", "--run", "run", "--model", model(name), "--items", write("items.csv", PAIRS))
    assert "ran literally" in shown and "later tokens' effect" in shown
    assert ("no position ids" in shown) == (name not in ("openai-gpt", "gemma3n_text"))
    if name == "gemma3n_text":
        assert "has no site to patch" in refused("surprisal", "--run", "run", "--patch", 1)


TEMPLATE = (
    "{BOS}System: today is {{ strftime_now('%d %B %Y') }}.<eos>"
    "{% for m in messages %}User: {{ m.content | trim }}<eos>\n{% endfor %}{{ 'Model:\n' }}"
)


@pytest.mark.parametrize(("bos", "lead"), [("{{ bos_token }}", "Two lines.\n\nOf examples."), ("", "")])
def test_a_chat_template_gives_one_bos_and_the_right_sites(model, bos, lead):
    folder, tokenizer = changed(model()), tiny.rehearsal_tokenizer()
    write(f"{small_study('study')}/demonstrations.txt", lead)
    assert "has no chat template" in refused("dev-gate", "--study", "study", "--model", folder, "--chat")
    tokenizer.chat_template = TEMPLATE.replace("{BOS}", bos)
    tokenizer.save_pretrained(folder)
    ok("dev-gate", "--run", "run", "--study", "study", "--model", folder.rename("chat"), "--chat")
    assert "chat template" in ok("explore")
    cell = load("run", "exploration").isel(family=0).sel(construction="active", question="agent", reversal=1)
    [family] = [row for row in rows(Path("study/families.csv").read_text()) if row["event"] == cell["family"]]
    asked = reference.v4_template(lead, "active", "agent").strip().removesuffix("\nAnswer: the")
    template = f"System: today is 01 January 2025.<eos>User: {asked}<eos>\nModel:\nAnswer: the"
    assert reference.distance(cell, reference.v4_cell(reference.Hooked("chat"), family, template, 1)) < 1e-4
    assert (cell["prompt_token"] == tokenizer.bos_token_id).sum("position").values.tolist() == [1, 1]

    ok("amend", "run", "child", "--reason", "why")
    assert "Model" in ok("check", "--study", "child", "--model", "chat").replace("|", "")
    edit("study/families.csv", "guard", "<eos>")
    assert "special token" in refused("check", "--study", "study", "--model", "chat", "--chat")
    edit("study/families.csv", "<eos>", "guard")
    edit("chat/chat_template.jinja", "System", "Rules")
    assert "chat template has changed" in refused("map", "--run", "run", "--model", Path("chat").rename("moved"))


@pytest.mark.slow
def test_gemma_4_refuses_by_name_what_has_no_meaning_in_it(model):
    study = pairs_study()
    ok("dev-gate", "--run", "shared", "--study", study, "--model", model("gemma4_text"))
    ok("map", "--run", "shared", "--region", "subject")
    found = load("shared", "map").sel(region="subject")
    moves = abs(found["log_odds"]).max(["pair", "direction"]) > 1e-4
    assert (found["foregone"] == "open").values.tolist() == moves.values.tolist() == [True] * 5 + [False] * 3
    assert "subject@5 is idle" in refused("confirm", "--run", "shared", "--site", "subject@5")
    ok("explore", "--run", "shared", "--site", "subject@0.1", "--site", "subject@1.1", "--subspace", "mean")
    ok("dev-gate", "--run", "routed", "--study", study, "--model", model("gemma4_text:experts"))
    assert "has no one mlp" in refused("map", "--run", "routed", "--component", "mlp")


@pytest.mark.slow
def test_two_revisions_that_serve_the_same_weights_are_one_model(model):
    again = tiny.save(tiny.build("llama", note="step 1000"), Path("step1000").resolve())
    other = tiny.save(tiny.build("llama", initializer_range=0.2), Path("step2000").resolve())
    models = "--model", model(), "--model", again, "--model", other
    panel = invoke("panel", "--study", pairs_study(), *models)
    warning = f"{model()} and {again} have the same weights"
    assert warning in " ".join(panel.stderr.split()) and panel.stderr.count("same weights") == 1
    assert warning in Page(file="comparison/report.html").first
    ok("surprisal", "--run", "run", "--items", write("items.csv", PAIRS), *models)
    assert load("run", "surprisal").attrs["deviations"].count("has the same weights as") == 1


@pytest.mark.parametrize("name", ["llama4_text", "ministral3"])
def test_a_text_model_is_read_from_its_multimodal_checkpoint(tmp_path, name):
    whole, prompt = tiny.with_vision(name), Prompt.of((2, 20, 30, 40))
    engine = engine_for(tiny.save(whole, tmp_path / "model"))
    [[score]] = engine.score([Job((Query(prompt, (Candidate("next", (7,)),)),), stem=2)], "tree")
    expected = whole(input_ids=torch.tensor([prompt.tokens])).logits[0, -1].log_softmax(-1)[7]
    assert engine.checkpoint.architecture == name and score.totals["next"] == pytest.approx(expected.item(), abs=1e-4)


def test_a_checksum_is_the_same_in_any_number_of_steps(monkeypatch):
    module = tiny.build("gpt2", n_inner=33)
    whole = weights.fingerprint(module)
    monkeypatch.setattr(weights, "_AT_ONCE", 100)
    assert weights.fingerprint(module) == whole
