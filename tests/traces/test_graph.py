"""Edge scores, circuits and paths on each architecture, against a graph that is written out."""

import random

import numpy as np
import pytest
import torch

from patchstudy.analysis.pairs.circuits.graph import Graph
from patchstudy.traces.errors import EngineError
from patchstudy.traces.gradients import attribution
from patchstudy.traces.job.attribution import Comparison
from patchstudy.traces.job.edits import Edit, Rewire, Swap, Zero
from patchstudy.traces.job.graph import Edges, Receiver
from patchstudy.traces.job.prompts import Prompt, Span
from patchstudy.traces.job.queries import Job, Query
from patchstudy.traces.job.reads import Candidate, Odds
from patchstudy.traces.job.sites import Site
from support import engine_for, fail_on_call, graph, reference, tiny

ONE = Prompt.of((2, 20, 30, 40, 50, 60, 70, 80, 90, 91))
OTHER = Prompt.of((2, 20, 30, 41, 50, 61, 70, 80, 90, 91))
ANSWERS = 5, 6
MARGIN = (1.0, Candidate("own", ANSWERS[:1])), (-1.0, Candidate("rival", ANSWERS[1:]))
WITHOUT = {"bloom": "does not know", "deepseek_v3": "one shared input", "gemma4_text": "scale", "opt:350m": "not a sum"}
QUICK = {"gemma2", "gpt2", "gpt_neox", "llama"}
EVERY = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
    for name in sorted({*tiny.CONFIGS, "gemma3"} - {*WITHOUT, "gemma4_text:experts"})
]


def shallow(name, folder):
    """Three blocks, which have every kind of edge."""
    model = tiny.build(name)
    config = model.config.get_text_config()
    decoder = model.get_decoder() if model.get_decoder() is not model else model.model
    del (decoder.h if hasattr(decoder, "h") else decoder.layers)[3:]
    config.num_hidden_layers = 3
    for key in ("layer_types", "no_rope_layers", "attention_layers", "mlp_layer_types"):
        if isinstance(config.__dict__.get(key), list):
            setattr(config, key, getattr(config, key)[:3])
    if name == "gpt_neo":
        config.attention_types = [[["global", "local", "global"], 1]]
    for bias in (each for key, each in model.named_parameters() if key.endswith("bias")):
        bias.data.normal_(std=0.2)
    return tiny.save(model, folder)


@pytest.mark.parametrize("name", EVERY)
def test_scores_circuits_and_paths_are_those_of_the_written_out_graph(name, tmp_path):
    folder = shallow(name, tmp_path / "model")
    engine, plain = engine_for(folder), graph.Graph(reference.Hooked(folder))
    shape = engine.checkpoint.graph
    named = Graph(shape.blocks, shape.heads, shape.is_parallel)
    assert sorted(named.edges) == sorted(plain.edges)
    with torch.no_grad():
        logp, own, _ = plain.run(ONE.tokens)
        donors = plain.run(OTHER.tokens)[1]
    assert torch.allclose(logp, plain.hooked.forward(ONE.tokens)[0], atol=1e-4)  # the written-out graph is the model

    expected = plain.scores(ONE.tokens, OTHER.tokens, ANSWERS, steps=2)
    comparison = Comparison(ONE, OTHER, MARGIN, ((1.0, 0.5), (0.5, 0.5)))
    for method in ("tree", "literal"):
        scores = named.of_edges(attribution.edge_scores(engine, method, [comparison]))
        assert scores == pytest.approx([expected[edge] for edge in named.edges], abs=1e-4)
    assert abs(scores).max() > 0.01

    reads, live = (Odds("margin", *ANSWERS),), tuple(range(3, 10))
    queries, wanted = [], []
    for share in (0, 0.6, 0.9, 1):
        inside = set(random.Random(0).sample(plain.edges, int(share * len(plain.edges))))
        outside = Edges.of(named.as_matrix(~np.isin(named.edges, list(inside))))
        queries.append(Query(ONE, reads, (Edit(Site(0, live, "embedding"), Rewire(Span(OTHER, live), outside)),)))
        wanted.append(plain.circuit(ONE.tokens, OTHER.tokens, inside))
    assert torch.allclose(wanted[0], plain.hooked.forward(OTHER.tokens)[0], atol=1e-4)

    at = torch.zeros(10, 1).index_fill(0, torch.tensor([5, 9]), 1)
    swap, to = Swap(Span(OTHER, (5, 9))), (Receiver("k", 2, 1), Receiver("v", 1, 2), Receiver("mlp", 1))
    queries.append(Query(ONE, reads, (Edit(Site(0, (5, 9), "mlp"), swap, to=to),)))
    wanted.append(plain.path(ONE.tokens, at * (donors["m0"] - own["m0"]), "m0", {"a2.h1<k>", "a1.h2<v>", "m1"}))
    to = Receiver("q", 2, 3), Receiver("mlp", 1), Receiver("logits")
    queries.append(Query(ONE, reads, (Edit(Site(1, (5, 9), "head", 2), Zero(), to=to),)))
    mixer = next(
        each
        for key, each in plain.attention(plain.hooked.blocks[1]).named_modules()
        if key.endswith(reference.PROJECTIONS)
    )
    sent = own["a1.h2"] - (
        0 if mixer.bias is None else getattr(plain.config, "residual_multiplier", 1) * mixer.bias / 4
    )
    wanted.append(plain.path(ONE.tokens, -at * sent, "a1.h2", {"a2.h3<q>", "m1", "logits"}))

    margins = [plain.margin(each, ANSWERS).item() for each in wanted]
    for method in ("tree", "literal"):
        [scores] = engine.score([Job(tuple(queries))], method)
        assert [score.probes["margin"] for score in scores] == pytest.approx(margins, abs=1e-4)
    assert len({round(margin, 4) for margin in margins}) == len(margins)


@pytest.mark.parametrize(("name", "words"), WITHOUT.items())
def test_an_architecture_with_no_graph_is_refused_by_name(model, name, words):
    with pytest.raises(EngineError, match=rf"\({name.split(':')[0]}\) has no paths or circuits, since .*{words}"):
        _ = engine_for(model(name)).checkpoint.graph


def test_long_comparisons_are_split_among_rows_with_the_same_scores(model, monkeypatch):
    engine = engine_for(model())
    margin = (1.0, Candidate("own", (5, 7, 8))), (-1.0, Candidate("rival", (6,)))
    comparisons = [Comparison(ONE, OTHER, margin, tuple((step / 4, 0.25) for step in range(5)))] * 2
    whole = attribution.edge_scores(engine, "tree", comparisons)
    monkeypatch.setattr(attribution.memory, "ROW_TOKENS", 30)
    rows = fail_on_call(monkeypatch, attribution.graph, "attributing", [], None)
    assert attribution.edge_scores(engine, "tree", comparisons) == pytest.approx(whole, abs=1e-4)
    assert len(rows) == 6
