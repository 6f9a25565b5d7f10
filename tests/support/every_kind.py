"""One test of every kind, for holding one way of running a model to another."""

import json

import numpy as np

from support import EQUAL_PAIRS, events, load, ok, pairs_study, units, write

FUNCTIONS = """
def entropy(logp, pair):
    return -(logp.exp() @ logp) + len(pair["family"])

def halfway(state, donor):
    return (state + donor) / 2
"""
STUDY = """
gate.fraction = 0.1
tests.das = { sites = ["subject@2"], subspace = { method = "das", steps = 2 } }
"""
# For a model of four blocks and a width of 32. Each has sites in both halves of it.
ANYWHERE = {
    "swap": "explore --site subject.all@0 --site end@2.1 --site subject@3.1.k --generate 2",
    "subspace": "explore --site subject@2 --subspace mean",
    "steering": "explore --site subject@2.mlp --edit steer --dose 1 --dose 2 --outcome probability",
    "trace": "map --region subject --region end --given noise:subject.all@embedding --edit restore --outcome kl",
    "heads": "map --region end --component head",
    "paths": "explore --site subject@0.1 --site end@1.mlp --to 2.mlp --to 3.1.q --to logits",
    "paths from the second card": "explore --site end@2.1 --to 3.mlp --given zero:end@3.0",
    "patterns": "explore --site end@1.0.pattern --site end@2.1.pattern",
    "knockout": "explore --site end@1-2.pattern --edit knockout --keys subject",
    "attention": "map --read attention --region end --keys subject",
    "whole pattern": "explore --read attention --site prompt.all@2.1",
    "lens": "map --read lens --region end",
    "direct": "map --read direct",
    "neurons": "explore --site subject@0.neuron.1,2 --site subject@2.neuron.5 --edit zero",
    "features": "explore --site subject@2.feature --dictionary dictionary",
    "named heads": "explore --circuit 0.1,2.0,3.3 --of heads",
    "named edges": "explore --circuit edges.json",
}
ONLY_LOCAL = {
    "own functions": "explore --site subject@2 --edit mine.py:halfway --outcome mine.py:entropy",
    "screening": "map --region subject --component head --screen 3",
    "circuit": "circuit --steps 2",
    "circuit of neurons": "circuit --of neurons --steps 2",
    "circuit of features": "circuit --of features --dictionary dictionary --region subject --steps 2",
    "das": "explore",
}
KINDS = ANYWHERE | ONLY_LOCAL


def prepare(is_parallel=False):
    """Write what the commands name."""
    header, *lines = EQUAL_PAIRS.splitlines()
    prompts = [line.rsplit(",", 2)[0] for line in lines]
    twice = [*prompts, *(line.replace("The", "A").replace(",", "2,", 1) for line in prompts)]
    table = [f"{line},a,the,{'test' if number > 5 else 'dev'}" for number, line in enumerate(twice)]
    pairs_study("study", "\n".join([f"{header},split", *table]))
    write("study/study.toml", STUDY)
    write("mine.py", FUNCTIONS)
    units.save_dictionary("dictionary", "blocks.2.hook_resid_post", units.fair_weights(32))
    write("edges.json", edges(is_parallel))


def edges(is_parallel=False):
    names = "input->m0", "m0->a2.h1<v>", "a2.h1->m3", "m3->logits", "m0->logits"
    shape = {"n_layers": 4, "n_heads": 4, "d_model": 32, "parallel_attn_mlp": is_parallel}
    return json.dumps({"cfg": shape, "edges": {name: {"in_graph": True} for name in names}})


def results(run, model, kinds, *flags, first=()):
    """Gate a run, and give each kind's result. Every command has the `flags`, and the gate also has `first`."""
    ok("dev-gate", "--run", run, "--study", "study", "--model", model, *first, *flags)
    found = {"gate": load(run, "development")}
    for kind in kinds:
        ok(*KINDS[kind].split(), "--run", run, *flags)
        found[kind] = load(run, events(run, "result")[-1]["stage"])
    return found


def gap(one, other):
    """The largest difference in any score, relative to its size where that is over 1. Summaries are left out."""
    gaps = []
    for name, values in one.data_vars.items():
        if values.dtype.kind == "f" and {"pair", "family", "edge", "unit"} & set(values.dims):
            assert (values.isnull() == other[name].isnull()).all(), name
            gaps.append((abs(values - other[name]) / np.maximum(1, abs(values))).fillna(0).max().item())
    return max(gaps)
