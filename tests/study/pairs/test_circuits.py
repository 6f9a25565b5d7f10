"""Finding a circuit, confirming it, paths, and MIB's JSON."""

import json
import lzma
import random
import shutil
from pathlib import Path

import pandas as pd
import pytest
import xarray as xr

from patchstudy import analysis, study
from patchstudy.analysis import figures
from patchstudy.analysis.pairs import several
from patchstudy.analysis.pairs.circuits import figures as circuit_figures
from patchstudy.analysis.pairs.circuits import measures, mib, sections
from patchstudy.analysis.pairs.circuits.graph import Graph, largest
from patchstudy.analysis.spec.files import CircuitFile
from patchstudy.study.measure import loading
from patchstudy.study.pairs.circuits import running
from patchstudy.study.pairs.design import BUILT_IN
from patchstudy.traces import graph_kernel
from patchstudy.traces.engine import Engine
from patchstudy.traces.gradients import attribution
from support import (
    EQUAL_PAIRS,
    MINIMAL_PAIRS,
    Page,
    append,
    events,
    fail_on_call,
    graph,
    ok,
    outside,
    pairs_study,
    reference,
    refused,
    rows,
    throw,
    tiny,
    write,
)
from support.mechanisms import Experiment

# In the planted model, block 1's heads carry the noun's number to the logits, and nothing else does anything.
PLANTED = {edge for head in range(4) for edge in (f"input->a1.h{head}<v>", f"a1.h{head}->logits")}
CONFIG = {"n_layers": 2, "n_heads": 4, "parallel_attn_mlp": False, "d_model": 64}
FAITHFUL = '[hypotheses.faithful]\nestimate = "faithfulness"\ncontrast = "overall"\nabove = 0.8\n'


def circuit_file(edges, name="circuit.json", **config):
    return write(name, json.dumps({"cfg": CONFIG | config, "edges": {edge: {"in_graph": True} for edge in edges}}))


@pytest.fixture(scope="module")
def _planted(tmp_path_factory):
    root = tmp_path_factory.mktemp("planted")
    _, table = tiny.planted(root / "model")
    ok("init", root / "study", "--study", "pairs")
    write(root / "study/pairs.csv", "".join(table.splitlines(keepends=True)[:33]))
    append(root / "study/study.toml", FAITHFUL)
    ok("dev-gate", "--run", root / "run", "--study", root / "study", "--model", root / "model")
    shutil.copytree(root / "run", root / "gated")
    ok("circuit", "--run", root / "run")
    shutil.copytree(root / "run", root / "found")
    ok("confirm", "--run", root / "run", "--circuit", 8)
    return root


@pytest.fixture
def planted(_planted, tmp_path):
    return shutil.copytree(_planted, tmp_path / "planted")


def test_the_planted_circuit_is_found_and_confirmed_and_random_ones_are_not_faithful(planted):
    run = analysis.open_run(planted / "run")
    found, tested = run["circuit"], run.patching
    assert set(found["edge_score"].to_series().abs().nlargest(8).index) == PLANTED == set(tested["edge"].values)
    assert (found.attrs["evidence"], tested.attrs["evidence"]) == ("exploratory", "confirmatory")
    assert not set(found["family"].values) & set(tested["family"].values)
    assert tested["faithfulness"].values == pytest.approx(1, abs=1e-3)
    assert tested["necessity"].values == pytest.approx(1, abs=1e-3)
    assert tested["random_faithfulness"].max() < 0.7 and tested["random_faithfulness"].median() < 0.1
    assert tested["verdict"].values.tolist() == ["supported"]
    assert "audit passed" in ok("audit", planted / "run")


def test_half_of_the_planted_circuit_from_a_file_is_contradicted_and_is_a_second_look(planted):
    study.confirm(planted / "found", circuit=8)
    half = circuit_file(edge for edge in PLANTED if "h0" in edge or "h1" in edge)
    tested = study.confirm(planted / "gated", circuit=half).patching
    margins = tested["circuit_margin"].mean(["pair", "condition"]).to_series()
    expected = (margins["circuit"] - margins["empty"]) / (margins["full"] - margins["empty"])
    overall = tested.sel(contrast="overall")
    assert overall["faithfulness_low"] < overall["faithfulness"] == pytest.approx(expected)
    assert 0.2 < expected < overall["faithfulness_high"] < 0.8
    assert (tested["verdict"].item(), tested.attrs["evidence"]) == ("contradicted", "exploratory")


def test_the_audit_sees_a_changed_margin(planted):
    run = analysis.open_run(planted / "run")
    found, tested = run["circuit"].copy(deep=True), run.patching.copy(deep=True)
    assert not measures.verify_curve(found) and not measures.verify_test(tested)
    found["empty_margin"][0, 0] += 0.1
    tested["circuit_margin"].loc[{"part": "circuit"}] += 0.1
    assert any("with no edges" in problem for problem in measures.verify_curve(found))
    assert any("faithfulness" in problem for problem in measures.verify_test(tested))


def test_a_stopped_search_resumes_to_the_same_numbers(planted, monkeypatch):
    for owner, name, call in ((attribution, "edge_scores", 3), (Engine, "jobs_that_fit", 1)):
        with monkeypatch.context() as patch:
            fail_on_call(patch, owner, name, [call], throw(KeyboardInterrupt()))
            assert "Interrupted" in refused("circuit", "--run", planted / "gated")
    calls = fail_on_call(monkeypatch, attribution, "edge_scores", [], None)
    resumed = study.find_circuit(planted / "gated")["circuit"]
    xr.testing.assert_equal(resumed, analysis.open_run(planted / "run")["circuit"])
    assert len(calls) == 1  # the check of the gradients


def one_answer_study():
    table = pd.DataFrame(rows(EQUAL_PAIRS))[["family", "base", "source"]].assign(answer="the")
    pairs_study(table=table.to_csv(index=False))
    write("study/study.toml", "[gate]\nfraction = 0.1")
    return table


@pytest.mark.parametrize(
    ("name", "words"),
    [("run_attribution", "gradient differs"), ("_differences", "graph differs"), ("head_values", "graph differs")],
)
def test_a_fault_in_both_engines_trips_the_checks(model, monkeypatch, name, words):
    one_answer_study()
    run = study.dev_gate("run", model=model("gpt2"), study="study")
    right = getattr(graph_kernel, name)
    monkeypatch.setattr(graph_kernel, name, lambda *each, **named: 1.05 * right(*each, **named))
    with pytest.raises(study.Refusal, match=f"{words}|gradient differs"):
        study.find_circuit(run)
    if name != "run_attribution":
        with pytest.raises(study.Refusal, match=words):
            study.patch(model("gpt2"), rows(EQUAL_PAIRS), "end@0.1", to="logits")


def test_of_two_searches_one_must_be_named_and_its_circuit_is_a_second_look(planted):
    study.find_circuit(planted / "found", steps=1)
    assert "scores with --steps 1 and 5. Add --steps" in refused("confirm", "--run", planted / "found", "--circuit", 8)
    assert "given by its size" in refused("confirm", "--run", planted / "found", "--steps", 1)
    tested = study.confirm(planted / "found", circuit=8, steps=1).patching
    assert (tested.attrs["circuit_result"], tested.attrs["evidence"]) == ("circuit-2", "exploratory")
    assert "runs patch different things" in refused("compare", planted / "found", planted / "run")


def test_gradients_in_bfloat16_are_refused_before_any_weights_load(planted, monkeypatch):
    calls = fail_on_call(monkeypatch, loading, "connect", [], None)
    write(planted / "study/study.toml", 'precision = "bfloat16"\ncircuit = 8')
    flags = "--run", "run", "--study", planted / "study", "--model", planted / "model"
    assert "cannot be checked in bfloat16" in refused("register", *flags)
    assert not calls


@pytest.mark.slow
def test_the_report_and_the_export_show_the_circuit_and_its_file_reads_back(planted):
    assert "gives alone 1.00" in Page(planted / "run").first
    ok("export", planted / "run", "--out", "paper")
    written = json.loads(Path("paper/circuit.json").read_text())
    assert {edge for edge, each in written["edges"].items() if each["in_graph"]} == PLANTED
    assert (written["cfg"], len(written["edges"]), sum(each["in_graph"] for each in written["nodes"].values())) == (
        CONFIG,
        110,
        6,
    )
    tested = analysis.open_run(planted / "run").patching
    again = study.confirm(planted / "gated", circuit="paper/circuit.json").patching
    xr.testing.assert_equal(again["circuit_margin"], tested["circuit_margin"])
    drawn = figures.circuit_graph(tested).axes[0]
    assert {text.get_text() for text in drawn.texts} == {"input", "1.0", "1.1", "1.2", "1.3", "logits"}
    assert len(drawn.patches) == 8


def test_a_circuit_with_no_scores_is_drawn_whole_or_not_at_all(planted, monkeypatch):
    tested = study.confirm(planted / "gated", circuit=circuit_file(PLANTED)).patching
    for module in (circuit_figures, sections):
        monkeypatch.setattr(module, "MOST_DRAWN", 4)
    assert len(figures.circuit_graph(tested).axes[0].patches) == 8
    assert any("too large to draw" in part for part in sections.tested(tested, full=True) if isinstance(part, str))


@pytest.mark.slow
def test_circuits_are_some_of_several_registered_tests(planted):
    tests = (
        '[tests.found]\ncircuit = 8\n[tests.half]\ncircuit = "half.json"\n'
        '[tests.direct]\nsites = "end@1.0"\nto = "logits"\n'
        f'{FAITHFUL}test = "found"\n'
        '[hypotheses.more]\ntest = "found"\nminus = "half"\nestimate = "faithfulness"\n'
        'contrast = "overall"\nabove = 0.1'
    )
    write(planted / "study/study.toml", tests)
    circuit_file((edge for edge in PLANTED if "h0" in edge or "h1" in edge), planted / "study/half.json")
    ok("register", "--run", "run", "--study", planted / "study", "--model", planted / "model")
    assert "runs the 8 edges of largest score" in Path("run/preregistration.md").read_text()
    ok("dev-gate", "--run", "run")
    together = study.confirm("run").patching
    assert together["verdict"].values.tolist() == ["supported"] * 2 and together.attrs["evidence"] == "confirmatory"
    alone = analysis.open_run(planted / "run").patching
    xr.testing.assert_equal(several.split(together)["found"]["circuit_margin"], alone["circuit_margin"])
    assert "audit passed" in ok("audit", "run")
    page = Page("run")
    assert all(f"“{name}”" in page.text for name in ("found", "half", "direct"))
    ok("export", "run", "--out", "paper")
    assert len(list(Path("paper").glob("*circuit.json"))) == 3


INFINITE = json.dumps({"cfg": CONFIG, "edges": {"input->logits": {"score": float("inf"), "in_graph": True}}})


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (lambda: 110, "has 110 edges"),
        (lambda: circuit_file(PLANTED, n_layers=12), "is for another model: it has n_layers 12, not 2"),
        (lambda: circuit_file({*PLANTED, "m1->m0"}), "lacks, such as 'm1->m0'"),
        (lambda: circuit_file(Graph(2, 4, is_parallel=False).edges), "cannot fail"),
        (lambda: circuit_file({"input->m0"}), "No path leads from the input to the logits"),
        (lambda: write("circuit.json", '{"edges": {}}'), "not a circuit in MIB's JSON: ['cfg']"),
        (lambda: write("circuit.json", INFINITE), "['score'] Input should be a finite number"),
        (lambda: "absent.json", "absent.json"),
    ],
)
@pytest.mark.slow
def test_a_circuit_that_cannot_run_is_refused_before_the_confirmation_starts(planted, given, words):
    run = shutil.move(planted / "gated", "runs/gated")  # away from its neighbour's confirmation
    assert words in refused("confirm", "--run", run, "--circuit", given())
    assert [event["stage"] for event in events(run, "saved")] == ["development"]
    assert study.confirm(run, circuit=circuit_file(PLANTED)).patching.attrs["evidence"] == "confirmatory"


def test_check_gives_the_size_of_the_graph_or_else_the_limit(planted, monkeypatch):
    flags = ["--study", planted / "study", "--model", planted / "model"]
    assert "The graph has 110 edges." in ok("check", *flags)
    monkeypatch.setattr(running, "MAX_EDGES", 100)
    assert "over the limit of 100" in ok("check", *flags)


def test_unequal_prompts_and_too_large_a_graph_are_refused_before_any_score(model, monkeypatch):
    ok("dev-gate", "--run", "run", "--study", pairs_study(), "--model", model())
    calls = fail_on_call(monkeypatch, Engine, "call", [], None)
    assert "a circuit needs as many tokens in both prompts" in refused("circuit", "--run", "run")
    monkeypatch.setattr(running, "MAX_EDGES", 100)
    assert "over the limit of 100" in refused("circuit", "--run", "run")
    assert not calls


@pytest.mark.parametrize(
    ("site", "to", "words"),
    [
        ("end@1", "logits", "heads or MLPs"),
        ("end@2.1", "2.0.q", "no site comes before"),
        ("end@2.1", "3.9.q", "4 heads"),
        ("end@2.1", "3.1", "receiver"),
    ],
)
def test_a_path_with_no_meaning_is_refused(model, site, to, words):
    with pytest.raises(study.Refusal, match=words):
        study.patch(model(), rows(MINIMAL_PAIRS), site, to=to)


@pytest.mark.parametrize("steps", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_search_with_one_answer_has_the_written_out_graphs_scores_and_margins(model, steps):
    table = one_answer_study()
    found = study.find_circuit(study.dev_gate("run", model=model("gpt2"), study="study"), steps=steps)["circuit"]
    plain = graph.Graph(reference.Hooked(model("gpt2")))
    encode = Experiment(plain.hooked, [], "swap").encode
    plain.margin = lambda logp, sign: sign * logp[-1, encode(" the")[1]]
    size = found["size"].values[-2]
    inside, scores = set(found["edge_score"].to_series().abs().nlargest(size).index), []
    for number in found["pair"].values:
        for own, other, sign in (("base", "source", -1), ("source", "base", 1)):
            prompts = encode(table[own][number]), encode(table[other][number])
            scores.append(plain.scores(*prompts, sign, steps))
            margin = found["curve_margin"].sel(pair=number, condition=own, ranking="absolute", size=size)
            assert margin == pytest.approx(plain.margin(plain.circuit(*prompts, inside), sign).item(), abs=1e-4)
    expected = pd.DataFrame(scores).mean()[found["edge"].values]
    assert found["edge_score"].values == pytest.approx(expected.values, abs=1e-4) and expected.abs().max() > 0.01


def test_paths_to_every_later_receiver_are_the_whole_patch_and_a_map_has_them(model):
    loaded, table = study.load_model(model()), rows(MINIMAL_PAIRS)
    last = loaded.checkpoint.blocks - 1
    later = ["logits", f"{last}.mlp", *(f"{last}.{head}.{part}" for head in range(4) for part in "qkv")]
    site = f"end@{last - 1}.mlp"
    whole, every, direct = (study.patch(loaded, table, site, to=to)["log_odds"] for to in (None, later, "logits"))
    xr.testing.assert_allclose(every, whole, atol=1e-4)
    assert abs(direct - whole).max() > 0.01
    ok("dev-gate", "--run", "run", "--study", pairs_study(), "--model", model())
    mapped = study.map_sites("run", component="mlp", region="end", to="logits")["map"]["log_odds"]
    mapped = mapped.sel(layer=last - 1, region="end")
    assert mapped.values == pytest.approx(direct.sel(kind="cross", pair=mapped["pair"]).values, abs=1e-4)


def test_random_circuits_are_whole_paths_and_pruning_keeps_only_edges_on_one():
    rng = random.Random(0)
    for seed in range(30):
        shape = Graph(rng.randint(1, 3), rng.randint(1, 3), rng.random() < 0.5)
        size = rng.randint(2, shape.size)
        drawn = shape.random_circuit(size, seed)
        assert drawn.sum() == size and (shape.pruned(drawn) == drawn).all()

        edges = rng.sample(shape.edges, size // 3)
        ends = {edge: (edge.split("->")[0], edge.split("->")[1].split("<")[0]) for edge in edges}
        paths, on_a_path = [[edge] for edge in edges if ends[edge][0] == "input"], set()
        for path in paths:
            paths += [[*path, edge] for edge in edges if ends[edge][0] == ends[path[-1]][1]]
            on_a_path.update(path if ends[path[-1]][1] == "logits" else [])
        assert (shape.pruned(shape.chosen(edges)) == shape.chosen(on_a_path)).all()


def test_mibs_example_prunes_to_its_published_counts():
    data, shape = lzma.decompress(outside("circuits/mib-ioi-eap-ig.json.xz").read_bytes()), Graph(12, 12, False)
    _, scores = mib.in_model(CircuitFile("", "example", data), shape, 768)
    assert shape.size == 32_491
    assert [shape.pruned(largest(abs(scores), size)).sum() for size in (32, 64, 324)] == [21, 45, 276]


@pytest.mark.slow
def test_gpt2s_name_movers_act_directly_and_the_s_inhibition_heads_through_their_queries():
    """As Wang et al. (2023) found."""
    loaded, table = study.load_model("openai-community/gpt2"), pd.read_csv(BUILT_IN["ioi"] / "pairs.csv").head(6)

    def effect(sites, to):
        return study.patch(loaded, table, sites, to=to)["log_odds"].sel(kind="cross").mean().item()

    assert effect("end@9.6", "logits") > 1
    inhibition = ["end@7.3", "end@7.9", "end@8.6", "end@8.10"]
    queries, keys, values = (
        effect(inhibition, [f"{head}.{part}" for head in ("9.9", "9.6", "10.0")]) for part in "qkv"
    )
    assert queries > 1 and max(abs(keys), abs(values)) < queries / 10
