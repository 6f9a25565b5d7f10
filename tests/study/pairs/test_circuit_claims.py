"""What a circuit's result may claim: necessity beside its control, and faithfulness by its value."""

import json

import pandas as pd
import pytest

from patchstudy import analysis, study
from patchstudy.analysis.pairs import several
from patchstudy.analysis.pairs.circuits import measures, sections
from patchstudy.analysis.pairs.circuits.graph import Graph
from patchstudy.analysis.pairs.shown import findings
from patchstudy.analysis.reports.answer import answer
from patchstudy.analysis.wording.parts import Methods
from support import EQUAL_PAIRS, graph, ok, reference, tiny, write
from support.mechanisms import Experiment

# In the planted model, block 1's heads carry the noun's number to the logits, and nothing else does anything.
EDGES = Graph(2, 4, is_parallel=False).edges
DETOUR = ["input->m0", "m0->logits"]
CIRCUITS = {
    "cut": [*(f"input->a1.h{head}<v>" for head in range(4)), *DETOUR],
    "heads": [*(f"a1.h{head}->logits" for head in range(4)), *DETOUR],
    "output": [*(edge for edge in EDGES if edge.endswith("logits") and edge != "input->m0"), "input->m0"],
    "idle": DETOUR,
}
NECESSITY = '[hypotheses.{0}]\ntest = "{0}"\nestimate = "necessity"\ncontrast = "overall"\nabove = 0.8\n'


def circuit_file(name, edges, blocks=2, width=64):
    config = {"n_layers": blocks, "n_heads": 4, "parallel_attn_mlp": False, "d_model": width}
    return write(name, json.dumps({"cfg": config, "edges": {edge: {"in_graph": True} for edge in edges}}))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("claims")
    _, table = tiny.planted(root / "model")
    write(root / "pairs.csv", "".join(table.splitlines(keepends=True)[:25]))
    for name, edges in CIRCUITS.items():
        circuit_file(root / f"{name}.json", edges)
    tests = [f'[tests.{name}]\ncircuit = "{name}.json"\n{NECESSITY.format(name)}' for name in CIRCUITS]
    write(root / "study.toml", "".join(tests))
    return study.confirm(study.dev_gate(study.register(root / "run", study=root, model=root / "model")))


@pytest.mark.slow
def test_necessity_is_supported_only_where_its_control_is_not(run):
    result = run.patching
    verdicts = {"cut": "inconclusive", "heads": "supported", "output": "inconclusive", "idle": "contradicted"}
    assert result["verdict"].to_series().to_dict() == verdicts
    overall = result.sel(contrast="overall")
    assert overall["necessity"].values == pytest.approx([1, 1, 1, 0], abs=1e-3)
    assert overall["necessity_control"].values == pytest.approx([1, 0, 0, 0], abs=0.02)
    said = " ".join(answer(analysis.open_run(run.path)).finding.sentences)
    assert "“cut” is inconclusive because cutting just the circuit's edges from the input would pass too" in said
    assert "“output” is inconclusive because every path" in said and "audit passed" in ok("audit", run.path)


def test_a_circuit_of_no_faithfulness_is_not_said_to_suffice_and_its_file_is_of_unknown_origin(run):
    said = answer(analysis.open_run(run.path))
    assert "gives back next to none" in said.finding.sentences[1]
    assert "right on 0% of the prompts, where the model is on 100%" in said.finding.sentences[1]
    parts = sections.tested(several.split(run.patching)["cut"], full=True)
    methods = " ".join(part.text for part in parts if isinstance(part, Methods))
    plan = (run.path / "preregistration.md").read_text()
    unknown = "cannot know on which prompts the circuit in cut.json was fitted"
    assert "suffice" not in methods and "not MIB's" not in methods
    assert all(unknown in text for text in (methods, plan, " ".join(said.warnings)))


@pytest.mark.parametrize(("scale", "words"), [(1.28, "overshoots the model by 28%"), (0.6, "gives back 60% of")])
def test_faithfulness_is_worded_by_its_value(run, scale, words):
    result = several.split(run.patching)["idle"].copy(deep=True)
    full, empty = (result["circuit_margin"].sel(part=part, drop=True) for part in ("full", "empty"))
    result["circuit_margin"].loc[{"part": "circuit"}] = empty + scale * (full - empty)
    assert words in findings.without_patches(result.assign(measures.of_a_test(result))).sentences[1]


def test_the_control_is_the_written_out_graphs_and_gemmas_graph_is_not_mibs(model):
    folder = model("gemma2")
    plain = graph.Graph(reference.Hooked(folder))
    config, encode = plain.config, Experiment(plain.hooked, [], "swap").encode
    edges = ["input->m0", "input->a1.h2<v>", "m0->logits", "a1.h2->logits"]
    file = circuit_file("circuit.json", edges, config.num_hidden_layers, config.hidden_size)
    pairs = pd.read_csv(write("pairs.csv", EQUAL_PAIRS))[:1].assign(base_answer="was", source_answer="the")
    result = study.patch(folder, pairs, circuit=file)
    inside = {*Graph.of(result.attrs).edges} - {*edges[:2]}
    logp = plain.circuit(encode(pairs["base"][0]), encode(pairs["source"][0]), inside)[-1]
    expected = logp[encode(" was")[1]] - logp[encode(" the")[1]]
    assert result["control_margin"].sel(condition="base").item() == pytest.approx(expected.item(), abs=1e-4)
    assert any(getattr(part, "text", "") == sections.NOT_MIBS for part in sections.tested(result, full=False))
