"""Tests and hypotheses as values, and how a result gives them back."""

import json
import pickle

import numpy as np
import pytest
import xarray as xr

from patchstudy.analysis import stored
from patchstudy.study import Circuit, Hypothesis, Patch, Refusal
from support import write

EDGES = {
    "cfg": {"n_layers": 8, "n_heads": 4, "parallel_attn_mlp": False, "d_model": 32},
    "edges": {"input->logits": {"in_graph": True}},
}


def test_values_compare_by_what_they_mean():
    patch = Patch(["End@3", "subject @ 1"], edit="Steer", dose=np.array([2, 1, 1]), to="3.1.V", subspace="DAS")
    same = Patch(("subject@1", "end@3"), edit="steer", dose=[1, 2], to=["3.1.v"], subspace={"method": "das"})
    assert patch == same and hash(patch) == hash(same) and pickle.loads(pickle.dumps(patch)) == same
    assert patch != same.replace(dose=3) and Patch("end@3", edit="steer") == Patch("end@3", edit="steer", dose=1)
    assert Circuit(np.int64(9)) == Circuit(9, steps=5) != Circuit(9, steps=1)
    assert Hypothesis(above=0.5) == Hypothesis(contrast="overall", direction="positive", above=0.5)
    with pytest.raises(ValueError, match="frozen"):
        patch.edit = "zero"


def test_a_file_is_read_when_the_test_is_built():
    np.save("probe.npy", np.eye(2, 8))
    patch = Patch("end@1", subspace="probe.npy")
    assert patch == Patch("end@1", subspace=np.eye(2, 8))
    np.save("probe.npy", np.eye(1, 8))
    assert patch.subspace.rank == 2 and patch != Patch("end@1", subspace="probe.npy")


@pytest.mark.parametrize(
    ("build", "key"),
    [
        (lambda: Patch("subject"), "sites"),
        (lambda: Patch("end@1", edit="erase"), "edit"),
        (lambda: Patch("end@1", dose=2), "dose"),
        (lambda: Patch("end@1", edit="steer", dose=float("nan")), "dose"),
        (lambda: Patch("end@1.1", to="3"), "to"),
        (lambda: Patch("end@1", subspace={"method": "mean", "rank": 2}), "subspace"),
        (lambda: Patch("end@1", subspace=[["a"]]), "subspace"),
        (lambda: Patch("end@1", subspace="absent.npy"), "absent.npy"),
        (lambda: Patch("end@1", site="end@2"), "site"),
        (lambda: Circuit(0), "circuit"),
        (lambda: Circuit(0.1), "circuit"),
        (lambda: Circuit(True), "circuit"),
        (lambda: Circuit(write("edges.json", json.dumps(EDGES)), steps=2), "steps"),
        (lambda: Hypothesis(test="a"), "direction"),
        (lambda: Hypothesis(estimate="necessity", above=0.5, condition="base"), "condition"),
        (lambda: Hypothesis(direction="positive", estimate="baseline", test="a"), "estimate"),
    ],
)
def test_a_bad_value_is_refused_by_its_key(build, key):
    with pytest.raises(Refusal, match=rf"(- |read ){key}\b"):
        build()


def test_a_notebook_shows_what_a_value_says_and_keeps_text_as_text():
    patch = Patch("subject@2", edit="mean")
    assert repr(patch) == "Patch(sites=['subject@2'], edit='mean')"
    assert "mean ablation at subject@2" in patch._repr_html_()
    page = Hypothesis(statement="<b>x</b>", test="a", minus="b", direction="negative")._repr_html_()
    assert "&lt;b&gt;x" in page and "in the test “a”, less that in the test “b”, will be negative" in page


@pytest.mark.parametrize(
    "build",
    [
        lambda: Patch(["subject.all@embedding", "end@2-4.1.k"], edit="mean"),
        lambda: Patch("end@1.mlp", edit="steer", dose=[-1, 2], to=["logits", "3.1.v"], subspace=np.eye(2, 8)),
        lambda: Patch("end@1", subspace={"method": "das", "rank": 3, "seed": 4, "fit_on": "long", "batch": 2}),
        lambda: Patch(subspace="mean"),
        lambda: Circuit(1234, steps=1),
        lambda: Circuit(12, steps=10),
        lambda: Circuit(write("edges.json", json.dumps(EDGES))),
    ],
)
def test_a_result_gives_its_test_back_with_or_without_the_json_that_older_ones_lack(build):
    test = build()
    coords = {"dose": list(test.dose)} if isinstance(test, Patch) and test.dose else {}
    for attrs in (stored.as_attrs(test), test.attrs):
        assert stored.test_of(xr.Dataset(coords=coords, attrs=attrs)) == test
