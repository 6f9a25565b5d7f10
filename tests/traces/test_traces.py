"""The engine on jobs that no study makes, and its guards."""

import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from patchstudy.study.measure.controls import random_basis
from patchstudy.traces import kernel
from patchstudy.traces.backends.local import Local
from patchstudy.traces.job.edits import Edit, NormMatched, RandomDirection, Swap, Toward
from patchstudy.traces.job.prompts import Prompt, Span
from patchstudy.traces.job.queries import Job, Query
from patchstudy.traces.job.reads import AnyOf, Candidate, Capture, Distribution, Odds, Probe
from patchstudy.traces.job.sites import BY_HEAD, Site
from patchstudy.traces.models.architectures import ARCHITECTURES
from patchstudy.traces.plans import tree
from support import STATES, edit, engine_for, load, ok, outcomes, places_in, reference, refused, tiny


@pytest.fixture(scope="module")
def engine(model):
    return engine_for(model("gemma3_text"))


# Three token ids, so that prompts often share prefixes.
tokens = st.lists(st.integers(5, 7), min_size=1, max_size=11).map(tuple)
STEM = (9, 8, 9)


@st.composite
def prompts(draw):
    prompt = Prompt.of((*STEM, 5, 6, *draw(tokens), 7))
    return prompt.without(range(4, 5)) if draw(st.booleans()) else prompt


def indices(prompt, size):
    return st.sets(st.integers(len(STEM), prompt.last), min_size=size, max_size=size).map(sorted).map(tuple)


@st.composite
def sites(draw, prompt):
    component, at = draw(st.sampled_from(STATES)), draw(indices(prompt, draw(st.integers(1, 2))))
    head = draw(st.integers(0, {"head": 3, "q": 3, "k": 1, "v": 1}.get(component, 0)))
    return Site(0 if component == "embedding" else draw(st.integers(0, 7)), at, component, head)


@st.composite
def edits(draw, prompt):
    site, donor = draw(sites(prompt)), draw(prompts())
    # Its own first words, so that a lexical direction is never zero.
    lexical = Span(Prompt.of((*STEM, 4, 4, 4, *draw(tokens), 7)), tuple(range(4, 4 + len(site.at))))
    direction = draw(st.sampled_from([None, Toward(lexical), RandomDirection(draw(st.integers(0, 9)))]))
    basis = random_basis(draw(st.integers(0, 1)), 8 if site.component in BY_HEAD else 32, draw(st.integers(1, 3)))
    swap = Swap(Span(donor, draw(indices(donor, len(site.at)))))
    return Edit(site, NormMatched(swap, direction) if direction else swap, draw(st.sampled_from([None, basis])))


@st.composite
def queries(draw):
    prompt = draw(prompts())
    candidates = [Candidate(str(n), each) for n, each in enumerate(draw(st.lists(tokens, max_size=2)))]
    captures = map(Capture, draw(st.lists(sites(prompt), max_size=2)))
    reads = (
        *candidates,
        AnyOf("set", ((5,), (6, 7), (6, 5, 5), (8,))),
        Probe("probe", *draw(indices(prompt, 1)), 3),
        Odds("odds", 5, 6),
        Distribution(),
        *captures,
    )
    return Query(
        prompt,
        reads,
        tuple(draw(st.lists(edits(prompt), max_size=3, unique_by=lambda edit: (edit.site.point, edit.site.head)))),
    )


def test_any_job_scores_in_both_engines_as_under_plain_hooks(engine, model, monkeypatch):
    hooked, reached, trim = reference.Hooked(model("gemma3_text")), set(), kernel._trim
    monkeypatch.setattr(kernel, "TRIM_FROM", 0)
    monkeypatch.setattr(kernel, "_trim", lambda *args: (reached.add("trim"), trim(*args)))

    @given(st.lists(queries(), min_size=1, max_size=4), st.sampled_from([0, 2]), st.sampled_from([1, 3]))
    def alike(some, stem, patches_per_row):
        [packed], [literal] = (
            engine.score([Job(tuple(some), stem, patches_per_row)], method) for method in ("tree", "literal")
        )
        for query, *scores in zip(some, packed, literal, strict=True):
            expected = reference.answer(hooked, query)
            for score in scores:
                logp = score.totals | score.probes | {"top": score.summary.top_logp[0], "kl": score.summary.kl}
                assert logp == pytest.approx(expected["logp"], abs=1e-4)
                assert score.norms == pytest.approx(expected["norms"], abs=1e-3)
                assert score.states.keys() == expected["states"].keys()
                for site, state in score.states.items():
                    assert state == pytest.approx(expected["states"][site], abs=1e-3)
                    reached.add("capture")
            reached.update(type(getattr(edit.change, "direction", edit.change)).__name__ for edit in query.edits)
            reached.update(type(edit.within).__name__ for edit in query.edits)
            reached.update(edit.site.component for edit in query.edits)
            if len({edit.site.layer for edit in query.edits}) > 1:
                reached.add("several blocks")

    alike()
    kinds = {"Swap", "Toward", "RandomDirection", "Basis", "NoneType"}
    assert reached == {"trim", "capture", *kinds, "several blocks", *STATES}


@pytest.mark.parametrize("name", tiny.each_architecture(sorted({*ARCHITECTURES, *tiny.CONFIGS, "gemma3"})))
def test_each_component_of_each_architecture_agrees_with_hooks(model, name):
    """Alone and together, from a donor of the same length and a longer one, and with the head's two rows alone."""
    engine, hooked = engine_for(model(name)), reference.Hooked(model(name))
    recipient, last = Prompt.of((2, 20, 30, 40, 50, 60, 70, 80, 90, 91)), engine.checkpoint.blocks - 1
    donors = (
        Span(Prompt.of((2, 20, 31, 41, 50, 60, 70, 80, 90, 91)), (3,)),
        Span(Prompt.of((2, 21, 32, 42, 52, 62)), (5,)),
    )

    def patches(reads):
        alone = [
            Edit(replace(place, at=at), Swap(donor))
            for layer, at, donor in ((0, (3,), donors[0]), (last, (recipient.last,), donors[1]))
            for place in places_in(engine.checkpoint, layer)
        ]
        heads = tuple(Edit(Site(0, (3,), "head", head), Swap(donors[0])) for head in range(4))
        return [Query(recipient, reads, edits) for edits in [(), *zip(alone), tuple(alone[:-1]), heads]]

    moved = set()
    for reads in ((Odds("odds", 5, 6),), (Candidate("long", (5, 6)), Candidate("short", (7,)))):
        some = patches(reads)
        expected = [reference.answer(hooked, query)["logp"] for query in some]
        for method, is_packed in (("tree", False), ("literal", False) if len(reads) == 1 else ("tree", True)):
            [scores] = engine.score([Job(tuple(some), patches_per_row=2, packed=is_packed)], method)
            found = [score.totals | score.probes for score in scores]
            assert found == [pytest.approx(each, abs=1e-4) for each in expected]
        moved |= {
            query.edits for query, each in zip(some, found, strict=True) if each != pytest.approx(found[0], abs=1e-3)
        }
        attention = next(n for n, query in enumerate(some) if query.edits and query.sites[0].component == "attention")
        assert found[-1] == pytest.approx(found[attention], abs=1e-4)  # all of a block's heads are its attention
    for query in some[1:]:
        is_faint = query.sites[0].layer == last and query.sites[0].component in ("q", "k")  # one late weight
        assert is_faint or query.edits in moved


@pytest.mark.parametrize("method", ["tree", "literal"])
def test_a_token_before_the_gap_moves_the_answer(engine, method):
    pair = [Query(Prompt.of((first, 6, 7, 8, 9)).without(range(2, 3)), (Candidate("next", (5,)),)) for first in (5, 6)]
    [[one, other]] = engine.score([Job(tuple(pair))], method)
    assert abs(one.totals["next"] - other.totals["next"]) > 1e-3


def test_a_bfloat16_checkpoint_is_loaded_as_float32(tmp_path):
    folder = tiny.save(tiny.build("gemma3_text").bfloat16(), tmp_path / "model")
    engine = engine_for(folder)
    [[score]] = engine.score([Job((Query(Prompt.of((2, 5, 6)), (Candidate("next", (7,)),)),))], "tree")
    assert (engine.numerics.dtype, engine.numerics.eager_attention) == ("float32", True)
    assert score.totals["next"] == pytest.approx(reference.Hooked(folder).forward([2, 5, 6])[0][-1, 7].item(), abs=1e-5)


def rounded_products(module):
    """What TF32 does: ten bits of each input's mantissa are kept."""
    forward = module.lm_head.forward
    module.lm_head.forward = lambda hidden: forward(hidden.half().float())


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (rounded_products, "as TF32 does"),
        (lambda module: module.bfloat16(), "runs in bfloat16"),
        (lambda module: module.set_attn_implementation("sdpa"), "eager attention"),
    ],
)
@pytest.mark.slow
def test_numerics_are_observed_and_refused_unless_allowed(model, monkeypatch, spoil, words):
    start = Local.__init__
    monkeypatch.setattr(Local, "__init__", lambda self, module, *rest: (spoil(module), start(self, module, *rest))[1])
    assert words in refused("dev-gate", "--run", "run", "--model", "rehearsal")
    ok("dev-gate", "--run", "run", "--allow-reduced-precision")
    ok("confirm", "--run", "run", "--allow-reduced-precision")
    attrs = load("run", "confirmation").attrs
    assert attrs["evidence"] == "exploratory" and words in attrs["deviations"]


def test_a_missing_weight_is_fatal(tmp_path):
    folder = tiny.save(tiny.build("llama"), tmp_path / "model")
    edit(folder / "config.json", '"num_hidden_layers": 8', '"num_hidden_layers": 9')
    assert "left random" in refused("dev-gate", "--model", folder)


def test_a_score_that_is_not_finite_is_an_error_and_no_failed_gate(tmp_path):
    broken = tiny.build("llama")
    broken.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    folder = tiny.save(broken, tmp_path / "model")
    assert "not a finite number" in refused("dev-gate", "--run", "run", "--model", folder, "--model", "rehearsal")
    assert outcomes("run") == ["model error"]


@pytest.mark.slow
def test_the_kernel_runs_in_a_process_that_lacks_the_package(engine, model, tmp_path):
    import nnsight
    from nnsight.intervention import serialization

    edit = Edit(Site(1, (2,)), NormMatched(Swap(Span(Prompt.of((2, 9, 9)), (2,))), RandomDirection(4)))
    query = Query(Prompt.of((2, 5, 6, 7)), (Candidate("next", (8, 9)),), (edit,))
    plan = tree.plan(Job((query,), stem=1), engine.checkpoint.width, engine.checkpoint.windows)
    arguments = (
        {**engine.checkpoint.layout, "dtype": "float32", "reads_weights": True, "rounds_alike": False},
        [plan.message()],
        {},
    )
    nnsight.register("patchstudy.traces")
    (tmp_path / "job").write_bytes(serialization.dumps((kernel.run_tree, arguments)))
    program = f"""
import pickle, sys
sys.modules["patchstudy"] = None
import nnsight, transformers
from nnsight.intervention import serialization
run, arguments = serialization.loads(open("job", "rb").read())
module = transformers.AutoModelForCausalLM.from_pretrained({str(model("gemma3_text"))!r}, attn_implementation="eager")
open("out", "wb").write(pickle.dumps(run(nnsight.NNsight(module), *arguments)[0]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    [there] = plan.scores(pickle.loads(Path("out").read_bytes()))
    [here] = plan.scores(engine.backend.call(kernel.run_tree, *arguments)[0])  # with no shortcuts, as on a server
    assert there.totals == pytest.approx(here.totals, abs=1e-6)
