"""Neurons and features as sites, and circuits of heads, neurons and features."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from patchstudy import study
from patchstudy.analysis import figures
from patchstudy.study import Circuit, Hypothesis, Patch, Read, Refusal, Study
from patchstudy.study.inputs.flags import overridden
from patchstudy.study.record.stages import driver
from patchstudy.traces.models.architectures import ARCHITECTURES
from patchstudy.traces.models.checkpoint import read_checkpoint
from patchstudy.traces.models.source import resolve
from support import (
    EQUAL_PAIRS,
    Page,
    events,
    fail_on_call,
    load,
    ok,
    reference,
    refused,
    rows,
    throw,
    tiny,
    units,
    write,
)
from support.questions import Question

ROWS = [row | {"base_answer": "a", "source_answer": "the"} for row in rows(EQUAL_PAIRS)]
SPLIT = [row | {"family": f"f{index}", "split": "dev" if index < 2 else "test"} for index, row in enumerate(ROWS[:4])]
NAMES = sorted({*ARCHITECTURES, "gemma3"})
EVERY = [pytest.param(name, marks=() if name == "gemma3_text" else pytest.mark.slow) for name in NAMES]
FIRST = {"pair": 0, "condition": "base"}


def plain_pairs(hooked, places, table):
    """A `Plain` for each recipient, the first pair's base first."""
    question = Question(hooked)
    for row in table:
        for own, donor in (("base", "source"), ("source", "base")):
            answers = [question.encode(f"{row[own]} {row[f'{each}_answer']}")[-1] for each in (own, donor)]
            yield units.Plain(hooked, places, question.encode(row[own]), question.encode(row[donor]), answers)


def patched_margin(result):
    logp = result["patched_logp"].sel(pair=0, direction="source_to_base").isel(kind=0)
    return (logp.sel(candidate="base") - logp.sel(candidate="source")).item()


def dictionary(hooked, hook_name="blocks.1.hook_resid_post", folder="sae"):
    weights = units.fair_weights(hooked.model.config.get_text_config().hidden_size)
    return units.save_dictionary(folder, hook_name, weights), units.features_of(weights)


def only(width, *indices):
    return torch.isin(torch.arange(width), torch.tensor(indices, dtype=torch.long))


@pytest.mark.parametrize("name", EVERY)
def test_neurons_their_sets_and_their_scores_agree_with_plain_pytorch(model, name):
    checkpoint = read_checkpoint(resolve(str(model(name))))
    if not all(checkpoint.neurons):
        with pytest.raises(Refusal, match=r"routed experts|does not know where"):
            study.patch(model(name), ROWS[:1], Circuit(["0.neuron.1"]))
        return
    loaded, hooked = study.load_model(model(name)), reference.Hooked(model(name))
    every = list(plain_pairs(hooked, [(layer, "neuron") for layer in range(checkpoint.blocks)], SPLIT[:2]))
    plain, at = every[0], slice(1, None)
    donor = plain.states(plain.donor)
    kept = [~only(width, *([1, 5] if layer == 1 else [])) for layer, width in enumerate(checkpoint.neurons)]
    expected = plain.with_only(kept, donor, at)
    assert abs(expected - plain.with_only([each | True for each in kept], donor, at)) > 2e-4
    for engine in ("tree", "literal"):
        found = study.patch(loaded, SPLIT[:1], "prompt.all@1.neuron.1,5", engine=engine)
        assert patched_margin(found) == pytest.approx(expected, abs=1e-4)

    gate, steps = study.dev_gate(model=loaded, pairs=SPLIT), 2 if checkpoint.embedding_width else 1
    if steps == 1:
        with pytest.raises(Refusal, match="--steps 1"):
            study.find_circuit(gate, of="neurons")
    found = study.find_circuit(gate, of="neurons", steps=steps).circuit
    scores = torch.stack([each.scores(each.states(each.donor), at, steps) for each in every]).mean(0).numpy()
    assert found["unit_score"].values == pytest.approx(scores, abs=1e-4)
    size = found["size"].values[-3]
    inside = only(len(scores), *np.argsort(-abs(found["unit_score"].values), kind="stable")[:size])
    ours = found["curve_margin"].sel(FIRST).sel(ranking="absolute", size=size).item()
    assert ours == pytest.approx(plain.with_only(inside.split(checkpoint.neurons), donor, at), abs=1e-4)


@pytest.mark.parametrize(
    ("of", "edit", "engine"), [("heads", "mean", "tree"), ("features", "zero", "tree"), ("features", "swap", "literal")]
)
def test_sets_and_scores_of_heads_and_features_agree_with_plain_pytorch(shallow_model, of, edit, engine):
    hooked = reference.Hooked(shallow_model())
    folder, coder = dictionary(hooked)
    places = [(layer, "heads") for layer in range(4)] if of == "heads" else [(1, "feature", coder)]
    every = list(plain_pairs(hooked, places, SPLIT))
    keys = {"of": of, "edit": edit, "region": "end"} | ({} if of == "heads" else {"dictionary": folder})

    def replacements(plain, fitted_on):
        if edit == "mean":
            means = [
                torch.stack(each).mean(0)
                for each in zip(*([s[-1] for s in p.states(p.own)] for p in fitted_on), strict=True)
            ]
            return [mean.expand(len(plain.own), -1) for mean in means]
        return [(edit == "swap") * each for each in plain.states(plain.donor)]

    gate = study.dev_gate(model=shallow_model(), pairs=SPLIT, engine=engine)
    found = study.find_circuit(gate, **keys).circuit
    other_family = [every[2:4]] * 2 + [every[:2]] * 2
    steps, last = 5 if edit == "swap" else 1, slice(-1, None)
    scores = [
        each.scores(replacements(each, others), last, steps) for each, others in zip(every, other_family, strict=False)
    ]
    expected = torch.stack(scores).mean(0).view(found.sizes["unit"], -1).sum(1)
    assert abs(expected).max() > 1e-3 and found["unit_score"].values == pytest.approx(expected.numpy(), abs=1e-4)

    tested = study.explore(gate, circuit=3).patching  # which takes the run's one search
    inside = torch.tensor(found["unit"].isin(tested["unit"]).values)
    assert set(np.flatnonzero(inside)) == set(np.argsort(-abs(found["unit_score"].values))[:3])
    widths = [each.shape[1] for each in every[0].states(every[0].own)]
    for part, kept in (("circuit", inside), ("complement", ~inside), ("empty", inside & False)):
        by_entry = kept.repeat_interleave(sum(widths) // len(kept)).split(widths)
        expected = every[0].with_only(by_entry, replacements(every[0], every[2:4]), last)
        assert tested["circuit_margin"].sel(FIRST).sel(part=part).item() == pytest.approx(expected, abs=1e-4)
    assert "audit passed" in ok("audit", gate.path)


@pytest.mark.parametrize(
    ("name", "hook_name", "site", "part"),
    [
        ("gemma3_text", "blocks.1.hook_mlp_out", "1.mlp.feature", "post_feedforward_layernorm"),
        ("gpt2", "blocks.1.hook_attn_out", "1.attention.feature", "attn"),
        ("llama", "blocks.2.hook_resid_pre", "1.feature", "feature"),
    ],
)
@pytest.mark.slow
def test_a_feature_is_edited_beside_other_edits_of_its_module(model, name, hook_name, site, part):
    hooked = reference.Hooked(model(name))
    folder, coder = dictionary(hooked, hook_name)
    [plain, _] = plain_pairs(hooked, [(1, part, coder)], ROWS[:1])
    [own] = plain.states(plain.own)
    chosen = own[-2].topk(2).indices.tolist()
    where = f"-2@{site}.{chosen[0]},{chosen[1]}"
    expected = plain.with_only([~only(own.shape[1], *chosen)], [0 * own], slice(-2, -1))
    assert abs(expected - plain.margin([lambda each: each]).item()) > 2e-4
    # At a dose of 0 this changes nothing, but taps the same module.
    beside = Patch(f"end@{site.removesuffix('.feature')}", edit="steer", dose=0, vector=np.ones(own.shape[1] // 2))
    for engine in ("tree", "literal"):
        found = study.patch(
            model(name), ROWS[:1], Patch(where, edit="zero", given=beside, dictionary=folder), engine=engine
        )
        assert patched_margin(found) == pytest.approx(expected, abs=1e-4)
        as_given = study.patch(model(name), ROWS[:1], "end@1", given=f"zero:{where}", dictionary=folder, engine=engine)
        logp = as_given["baseline_logp"].sel(FIRST)
        assert (logp.sel(candidate="base") - logp.sel(candidate="source")).item() == pytest.approx(expected, abs=1e-4)
    assert 0.9 < min(json.loads(found.attrs["variance_explained"]).values()) < 1


@pytest.mark.parametrize(
    "keys",
    [{"edit": "mean"}, {"edit": "steer", "dose": 2}, {"edit": "noise"}, {"outcome": "kl"}, {"subspace": "mean"}],
    ids=str,
)
@pytest.mark.slow
def test_some_units_take_any_edit_as_both_engines_and_their_whole_site_do(shallow_model, keys):
    hooked = reference.Hooked(shallow_model())
    every = ",".join(map(str, range(hooked.model.config.intermediate_size)))
    whole, listed = (
        study.patch(shallow_model(), ROWS, f"subject@1.neuron{each}", **keys) for each in ("", f".{every}")
    )
    assert listed["patched_logp"].values == pytest.approx(whole["patched_logp"].values, abs=1e-5)
    keys = keys | {"dictionary": dictionary(hooked)[0], "sites": ["subject@1.neuron.3,9", "end@1.feature.0,1,2,3,4,5"]}
    found = study.patch(shallow_model(), ROWS, **keys)  # which cross-checks the engines
    assert found["patch_norm"].isel(kind=0).max(["pair", "direction"]).min() > 0


def test_prompts_of_unequal_length_are_matched_from_their_ends(shallow_model):
    hooked = reference.Hooked(shallow_model())
    table = [row | {"source": row["source"].replace("subject:", "subject:very ")} for row in SPLIT]
    gate = study.dev_gate(model=shallow_model(), pairs=table)
    found = study.find_circuit(gate, of="neurons", steps=1).circuit
    scores = []
    for number, plain in enumerate(plain_pairs(hooked, [(layer, "neuron") for layer in range(4)], table[:2])):
        shared = next(index for index, each in enumerate(plain.own) if each != plain.donor[index])
        shift = len(plain.donor) - len(plain.own)
        order = [index if index < shared else max(shared, index + shift) for index in range(len(plain.own))]
        donor = [each[order] for each in plain.states(plain.donor)]
        empty = plain.with_only([torch.tensor(False)] * 4, donor, slice(None))
        assert shift and found["empty_margin"].values.ravel()[number] == pytest.approx(empty, abs=1e-4)
        plain.donor = [plain.donor[index] for index in order]
        scores.append(plain.scores(donor, slice(None), 1))
    assert found["unit_score"].values == pytest.approx(torch.stack(scores).mean(0).numpy(), abs=1e-4)
    assert "matched from its end" in found.attrs["deviations"]


def planted_units(folder):
    """As `tiny.planted`, but that the number reaches the answer only through block 0's neurons 3 and 7."""
    direction, table = tiny.planted(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    basis = torch.linalg.qr(torch.cat([torch.tensor(direction)[:, None], torch.randn(64, 63)], dim=1)).Q.T
    number, written, mlp = torch.tensor(direction), basis[1], model.model.layers[0].mlp
    model.model.embed_tokens.weight -= (model.model.embed_tokens.weight @ written)[:, None] * written
    for weight in (mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight):
        weight.normal_(std=0.02)
    mlp.down_proj.weight -= written[:, None] * (written @ mlp.down_proj.weight)
    for neuron, sign in ((3, 1), (7, -1)):
        mlp.gate_proj.weight[neuron] = mlp.up_proj.weight[neuron] = sign * number
        mlp.down_proj.weight[:, neuron] = 0.3 * sign * written
    model.lm_head.weight[:] += (model.lm_head.weight @ number)[:, None] * (written - number)
    model.save_pretrained(folder)
    sae = units.save_dictionary("sae", "blocks.0.hook_resid_post", units.fair_weights(64, basis))
    return rows(table)[:24], sae


@pytest.mark.slow
def test_planted_units_are_found_registered_and_confirmed(tmp_path):
    table, sae = planted_units(tmp_path / "model")
    tests = {
        "neurons": Circuit(2, of="neurons", region="subject"),
        "features": Circuit(2, of="features"),
        "null": Circuit(["0.neuron.1,2"]),
        "zeroed": Circuit("0.neuron.3,7", edit="zero"),
        "edges": Circuit(8),
        "one": Patch("subject@0.feature.1,65"),
        "lens": Read("end@1", read="lens", given="zero:subject@0.feature.1,65"),
    }
    hypotheses = {name: Hypothesis(test=name, estimate="faithfulness", above=0.8) for name in list(tests)[:3]}
    hypotheses["less"] = Hypothesis(test="neurons", minus="zeroed", estimate="faithfulness", direction="positive")
    mine = Study(pairs=table, models=["model"], tests=tests, hypotheses=hypotheses, dictionary=sae)
    assert Study.read(mine.write("written")) == mine
    with pytest.raises(Refusal, match="each has its own"):
        mine.replace(dictionary=units.save_dictionary("other", "blocks.0.hook_resid_post", units.fair_weights(64)))
    ok("register", "--run", "run", "--study", "written")
    ok("dev-gate", "--run", "run")
    said = ok("confirm", "--run", "run")
    run = study.confirm("run")
    assert run.tests["neurons"]["unit"].values.tolist() == ["0.neuron.3", "0.neuron.7"]
    assert run.tests["features"]["unit"].values.tolist() == ["0.feature.1", "0.feature.65"]
    one, other = (run.tests[name]["faithfulness"].sel(contrast="overall").item() for name in ("neurons", "zeroed"))
    assert run.verdicts["mean"]["less"] == pytest.approx(one - other, abs=1e-6)
    assert run.verdicts["verdict"].tolist()[:3] == ["supported", "supported", "contradicted"]
    null = run.tests["null"].sel(contrast="overall")
    assert null["faithfulness"] <= null["random_faithfulness"].max() and abs(null["faithfulness"]) < 0.05
    full, empty = (run.tests["neurons"]["circuit_margin"].sel(part=part).mean().item() for part in ("full", "empty"))
    assert run.tests["neurons"]["carried"].sel(contrast="overall").item() == pytest.approx((full - empty) / (2 * full))
    assert "confirmatory" in said.lower() and "audit passed" in ok("audit", "run")

    found = run[run.tests["neurons"].attrs["circuit_result"]].sel(leading="0.neuron.3")
    assert found["promoted_tokens"].item().startswith("' are'")
    assert all(token.endswith("s") for token in found["exciting_tokens"].item().split("'")[1::2])
    assert found["activation"].sel(condition="source") > 10 * abs(found["activation"].sel(condition="base"))
    assert "each one outside it is replaced" in (run.path / "preregistration.md").read_text()
    assert "explains 9" in Page("run").text
    assert [bar.get_height() for bar in figures.units_by_block(run.tests["null"]).axes[0].patches] == [2]


@pytest.mark.slow
def test_a_set_is_exported_and_read_back(tmp_path):
    table, sae = planted_units(tmp_path / "model")
    run = study.confirm(study.dev_gate(run="run", model="model", pairs=table), circuit=2, of="features", dictionary=sae)
    ok("export", "run")
    names = Path("run/export/circuit.txt").read_text()
    ok("explore", "--run", "run", "--circuit", names, "--dictionary", sae)
    assert load("run", "exploration")["unit"].values.tolist() == run.patching["unit"].values.tolist()


def test_a_dictionary_that_changed_or_does_not_fit_is_refused_and_spends_nothing(tmp_path):
    table, sae = planted_units(tmp_path / "model")
    Study(pairs=table).write("study")
    write("study/study.toml", 'models = ["model"]\nsites = ["subject@0.feature.1,65"]\ndictionary = "sae"\n')
    Path("study/sae").symlink_to(Path(sae).absolute())
    ok("dev-gate", "--run", "run", "--study", "study")
    earlier = Patch("subject@0.feature.1", dictionary=sae)
    frozen, good = Path(sae, "sae_weights.safetensors").read_bytes(), units.fair_weights(64)
    units.save_dictionary(sae, "blocks.0.hook_resid_post", good)
    assert "differs from" in refused("confirm", "--run", "run")
    with pytest.raises(Refusal, match="has changed since it was frozen"):
        study.patch("model", table[:1], earlier)
    Path(sae, "sae_weights.safetensors").write_bytes(frozen)
    for hook_name, weights, cause in [
        ("blocks.0.hook_resid_post", good | {"W_dec": -good["W_dec"]}, "worse than the states' mean"),
        ("blocks.0.hook_resid_post", units.fair_weights(8), "reads 8 units"),
        ("blocks.1.hook_resid_post", good, "has no dictionary. bad is of 1.feature"),
        ("blocks.0.hook_resid_pre", good, "no site here"),
        ("blocks.0.attn.hook_z", good, "no site here"),
        ("blocks.0.hook_resid_post", good | {"scaling_factor": torch.ones(128)}, "scaling_factor"),
    ]:
        assert cause in refused(
            "confirm", "--run", "run", "--dictionary", units.save_dictionary("bad", hook_name, weights)
        )
    for config in ({"normalize_activations": "layer_norm"}, {"architecture": "gated"}, {"activation_fn": "topk"}):
        units.save_dictionary("bad", "blocks.0.hook_resid_post", good, **config)
        assert next(iter(config)) in refused("confirm", "--run", "run", "--dictionary", "bad")
    assert study.confirm("run").patching.attrs["evidence"] == "confirmatory"


@pytest.mark.slow
def test_units_reads_and_outcomes_run_in_bfloat16(tmp_path):
    table, sae = planted_units(tmp_path / "model")
    for test, variable in [
        (Circuit("0.neuron.3,7"), "circuit_margin"),
        (Patch("subject@0.feature.1,65", dictionary=sae, outcome="probability"), "probability"),
        (Read("end@1", read="lens", given="mean:subject@0.neuron.3"), "lens"),
        (Read("end@1.0", keys="subject"), "attention"),
    ]:
        exact, rounded = (study.patch("model", table[:8], test, precision=each) for each in ("float32", "bfloat16"))
        assert abs(rounded[variable] - exact[variable]).max() < 0.05 * abs(exact[variable]).max()


def test_a_release_is_fetched_once_and_only_whole(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "sae_lens", None)
    with pytest.raises(Refusal, match=r"patchstudy\[dictionaries\]"):
        Patch("end@0.feature.1", dictionary="a-release:layer_0/width")
    asked = []

    def from_pretrained(*names):
        asked.append(names)

        def save_model(folder):
            units.save_dictionary(folder, "blocks.0.hook_resid_post", units.fair_weights(8))
            assert len(asked) > 1, "the disk is full"

        return SimpleNamespace(save_model=save_model)

    monkeypatch.setitem(sys.modules, "sae_lens", SimpleNamespace(SAE=SimpleNamespace(from_pretrained=from_pretrained)))
    with pytest.raises(Refusal, match="the disk is full"):
        Patch("end@0.feature.1", dictionary="a-release:layer_0/width")
    one, other = (Patch("end@0.feature.1", dictionary="a-release:layer_0/width") for _ in range(2))
    assert one == other and asked == [("a-release", "layer_0/width")] * 2


def test_a_files_scores_take_a_size(shallow_model):
    gate = study.dev_gate(run="run", model=shallow_model(), pairs=SPLIT)
    found = study.explore(gate, circuit=60).patching
    scores = study.find_circuit(gate).circuit["edge_score"].to_series()
    config = {"n_layers": 4, "n_heads": 4, "parallel_attn_mlp": False, "d_model": int(found.attrs["graph_width"])}
    edges = {edge: {"score": score, "in_graph": False} for edge, score in scores.items()}
    write("scores.json", json.dumps({"cfg": config, "edges": edges}))
    assert "--size" in refused("explore", "--run", "run", "--circuit", "scores.json")
    sized = study.explore(gate, circuit="scores.json", size=60).patching
    assert sized["edge"].values.tolist() == found["edge"].values.tolist() and "audit passed" in ok("audit", "run")


def test_what_the_flags_leave_open_is_as_in_the_one_search_of_that_kind():
    search = Circuit(1, of="neurons", region="subject", edit="mean")

    def asked(*others, **flags):
        return overridden(Patch(), flags, [search, *others])

    assert asked(circuit=5) == asked(Circuit(1), circuit=5, of="neurons") == search.replace(circuit=5)
    assert asked(circuit=5, edit="swap", steps=2) == Circuit(5, of="neurons", region="subject", steps=2)
    assert asked(circuit="3.neuron.1") == search.replace(circuit="3.neuron.1")
    assert asked(circuit=5, of="heads") == Circuit(5, of="heads")
    with pytest.raises(Refusal, match="--of edges and neurons"):
        asked(Circuit(1), circuit=5)


def test_a_fit_of_units_means_resumes(shallow_model, monkeypatch):
    gate = study.dev_gate(run="run", model=shallow_model(), pairs=SPLIT)
    keys = {"site": "end@1.neuron.2,5", "edit": "mean"}
    with monkeypatch.context() as patch, pytest.raises(Refusal):
        fail_on_call(patch, driver, "_analyse_and_publish", [1], throw(Refusal("stopped")))
        study.explore(gate, **keys)
    assert study.explore(gate, **keys)["means"].sizes["unit"] == 2
    assert len([each for each in events("run", "saved") if each["stage"] == "means"]) == 1


def test_what_has_no_meaning_is_refused_by_name(shallow_model):
    folder, _ = dictionary(reference.Hooked(shallow_model()))
    study.dev_gate(run="run", model=shallow_model(), pairs=SPLIT)
    for flags, cause in [
        ("--site end@1.neuron.9999", "run from 0 to"),
        ("--site end@1.feature.3", "has no dictionary"),
        (f"--site end@1 --dictionary {folder}", "is for features"),
        ("--site end@1 --of neurons", "is for a circuit"),
        ("--circuit 5 --of features", "needs their dictionary"),
        ("--circuit 16 --of heads", "cannot fail"),
        ("--circuit 12 --of heads --region subject", "cannot fail"),
        ("--circuit 3.1,3.2 --region subject", "No later block"),
        ("--circuit 1.1,9.1", "no unit 9.1"),
        ("--circuit 1.1,1.neuron.2", "one kind"),
        ("--circuit 5 --edit mean", "of edges takes no edit"),
        ("--circuit 5 --of heads --edit zero --steps 3", "one step"),
        ("--circuit 5 --of heads --region nowhere", "not a region"),
    ]:
        assert cause in refused("explore", "--run", "run", *flags.split()), flags
    bos = reference.Hooked(shallow_model()).tokenizer.bos_token
    marked = [row | {key: f"{{start:{bos}}}{row[key]}" for key in ("base", "source")} for row in ROWS[:1]]
    with pytest.raises(Refusal, match="has the BOS"):
        study.patch(shallow_model(), marked, "start@1.feature.3", edit="zero", dictionary=folder, text="exact")
    with pytest.raises(Refusal, match="as a text"):
        Circuit([9.9, 10.10])
    assert Patch(["END@3.neuron.7", "end@3.neuron.2, 7"]).sites == ("end@3.neuron.2,7",)
