"""What stored runs and ledgers rely on: each result's variables, each stage's request, and a study's hash.

tests/data/golden.json changes only with a new format. Running this file prints what it would now hold.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from patchstudy import study
from patchstudy.study.pairs.design import BUILT_IN
from patchstudy.study.pairs.kind import PAIRS
from patchstudy.study.record.evidence.sightings import study_key
from support import EQUAL_PAIRS, ROOT, events, tiny, write

GOLDEN = ROOT / "tests" / "data" / "golden.json"
CIRCUIT = {
    "cfg": {"n_layers": 8, "n_heads": 4, "parallel_attn_mlp": False, "d_model": 32},
    "edges": {"input->m0": {"in_graph": True}, "m0->logits": {"in_graph": True}},
}
# Each is spelt as a user might, since a hash follows the file.
STUDY_FILES = {
    "blank": "",
    "at the top": 'sites = ["End@3", "subject@1"]\nedit = "Steer"\ndose = [2, 1]\nsubspace = "probe.npy"\n',
    "a circuit at the top": "sites = []\ncircuit = 300\nsteps = 2\n",
    "a fit at the top": 'direction = "source_to_base"\nto = "logits"\n[subspace]\nmethod = "DAS"\nrank = 2\n',
    "tests": """
gate.fraction = 0.1
tests.swapped = { sites = "Subject @ 1", edit = "swap" }
tests.span = { sites = ["end@2.1.k", "subject.all@embedding"], edit = "mean" }
tests.steered = { sites = ["subject@1-2.mlp"], edit = "steer", dose = [2, -1], subspace = "probe.npy" }
tests.path = { sites = "subject@1.mlp", to = ["logits", "3.1.V"], subspace = "mean" }
tests.found = { circuit = 400, steps = 2 }
tests.given = { circuit = "edges.json" }
hypotheses.a = { test = "steered", dose = 2, contrast = "overall", above = 1, smallest_effect = 1 }
hypotheses.b = { estimate = "Baseline", condition = "Base", contrast = "overall", direction = "negative" }
""",
}


def folder_of(name):
    folder = Path(name)
    folder.mkdir()
    write(folder / "study.toml", STUDY_FILES[name])
    write(folder / "pairs.csv", EQUAL_PAIRS)
    write(folder / "edges.json", json.dumps(CIRCUIT))
    np.save(folder / "probe.npy", np.eye(2, 32))
    return folder


def hashes():
    found = {}
    for name, folder in (BUILT_IN | {name: folder_of(name) for name in STUDY_FILES}).items():
        files = PAIRS.gather(folder)
        choices = PAIRS.implied(files)
        design = PAIRS.parse(files, choices)
        key = study_key(PAIRS, design, SimpleNamespace(choices=choices), 8)
        found[name] = {"hash": key, "settings": design.study.flat()}
    return found


def results(model):
    run = study.dev_gate("run", model=model, study=folder_of("tests"))
    study.map_sites(run, region="subject", component="mlp", edit="zero", window=2, screen=2)
    study.explore(run, site="subject@1", subspace="das", rank=2, direction="source_to_base")
    run = study.confirm(run)
    found = {}
    for event in events(run.path, "started"):
        request = {key: value for key, value in (event["request"] or {}).items() if not key.endswith("_sha256")}
        variables = {name: " ".join(each.dims) for name, each in run[event["stage"]].variables.items()}
        found[event["stage"]] = {"request": request, "variables": variables}
    return found


def test_a_study_keeps_its_hash_and_its_recorded_settings():
    assert hashes() == json.loads(GOLDEN.read_text())["studies"]


@pytest.mark.slow
def test_each_result_keeps_its_request_and_its_variables(model):
    assert results(model()) == json.loads(GOLDEN.read_text())["results"]


if __name__ == "__main__":
    tiny.save(tiny.build("llama"), Path("model"))
    made = results("model")
    Path("tests").rename("used")
    print(json.dumps({"studies": hashes(), "results": made}, indent=1, sort_keys=True))
