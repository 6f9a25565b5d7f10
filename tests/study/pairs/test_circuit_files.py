"""What `--circuit` is given, and what of that is refused."""

import contextlib
import json

import pytest

from patchstudy import study
from patchstudy.analysis.spec.files import CircuitFile
from support import MINIMAL_PAIRS, rows


@pytest.mark.parametrize(
    ("nodes", "more_edges", "words"),
    [
        ({"m0": {"neurons": [1, 1]}, "m1": {"neurons": None}}, "", None),
        ({"m0": {"in_graph": True, "neurons": [1, 0]}}, "", "only some `neurons` of its node 'm0'"),
        ({}, ', "input->m0": {"in_graph": false}', "lists 'input->m0' twice"),
    ],
)
def test_a_file_that_says_more_than_which_edges_are_in_is_refused(nodes, more_edges, words):
    config = json.dumps({"n_layers": 2, "n_heads": 4, "parallel_attn_mlp": False, "d_model": 2})
    edges = '"input->m0": {"in_graph": true}, "m0->logits": {"in_graph": true}' + more_edges
    text = f'{{"cfg": {config}, "nodes": {json.dumps(nodes)}, "edges": {{{edges}}}}}'
    with pytest.raises(study.Refusal, match=words) if words else contextlib.nullcontext():
        assert len(CircuitFile.of("circuit.json", text.encode()).content.edges) == 2


@pytest.mark.parametrize("size", ["1%", "0.01", "1,000"])
def test_a_size_that_is_no_whole_number_is_not_taken_for_a_file(size):
    with pytest.raises(study.Refusal, match="Give a whole number of edges"):
        study.patch("rehearsal", rows(MINIMAL_PAIRS), circuit=size)
