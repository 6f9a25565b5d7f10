"""The engine on jobs that no study makes, and its guards."""

import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reference
import tiny
from patchstudy.traces import crosscheck, kernel, tree
from patchstudy.traces.checkpoint import describe
from patchstudy.traces.engine import Engine
from patchstudy.traces.job import Job, Patch, Prompt, Query, Span
from patchstudy.traces.local import Local
from patchstudy.traces.source import resolve
from support import edit, load, ok, outcomes, refused


def engine_for(folder):
    checkpoint = describe(resolve(str(folder)))
    return Engine(checkpoint, Local.load(checkpoint, "cpu"))


@pytest.fixture(scope="module")
def engine(model):
    return engine_for(model("gemma3_text"))


# Three token ids, so that prompts often share prefixes.
tokens = st.lists(st.integers(5, 7), min_size=1, max_size=11).map(tuple)
STEM = (9, 8, 9)


@st.composite
def spans(draw, size):
    prompt = Prompt.of((*STEM, 5, 6, *draw(tokens), 7))
    if draw(st.booleans()):
        prompt = prompt.without(range(4, 5))
    at = draw(st.sets(st.integers(len(STEM), len(prompt.tokens) - 1), min_size=size, max_size=size))
    return Span(prompt, tuple(sorted(at)))


@st.composite
def queries(draw):
    size = draw(st.integers(1, 2))
    own = draw(spans(size))
    # Its own first word, so that a lexical direction is never zero.
    lexical = Span(Prompt.of((*STEM, 4, *draw(tokens), 7)), tuple(range(4, 4 + size)))
    toward = draw(st.sampled_from([None, lexical, draw(st.integers(0, 9))]))
    patch = draw(st.sampled_from([Patch(draw(st.integers(0, 7)), own.at, draw(spans(size)), toward)] * 2 + [None]))
    candidates, capture = tuple(draw(st.lists(tokens, max_size=2))), tuple(draw(st.sets(st.integers(0, 7), max_size=2)))
    return Query(own.prompt, candidates, ((own.at[0], 3),), patch, True, capture)


def test_any_job_scores_alike_in_both_engines(engine, monkeypatch):
    reached, trim = set(), kernel._trim
    monkeypatch.setattr(kernel, "TRIM_FROM", 0)
    monkeypatch.setattr(kernel, "_trim", lambda *args: (reached.add("trim"), trim(*args)))

    @given(st.lists(queries(), min_size=1, max_size=4), st.sampled_from([0, 2]))
    def alike(some, stem):
        [packed], [literal] = (engine.score([Job(tuple(some), stem)], method) for method in ("tree", "literal"))
        for query, one, other in zip(some, packed, literal, strict=True):
            assert crosscheck.difference(one, other) < 1e-4
            assert one.kl == pytest.approx(other.kl, abs=1e-4)
            assert one.norm == pytest.approx(other.norm, abs=1e-3)
            if query.capture:
                assert one.states == pytest.approx(other.states, abs=1e-3)
                reached.add("capture")
            if query.patch:
                reached.add(type(query.patch.toward).__name__)

    alike()
    assert reached == {"trim", "capture", "Span", "int", "NoneType"}


@pytest.mark.parametrize("method", ["tree", "literal"])
def test_a_token_before_the_gap_moves_the_answer(engine, method):
    pair = [Query(Prompt.of((first, 6, 7, 8, 9)).without(range(2, 3)), ((5,),)) for first in (5, 6)]
    [[one, other]] = engine.score([Job(tuple(pair))], method)
    assert abs(one.totals[0] - other.totals[0]) > 1e-3


def test_a_bfloat16_checkpoint_is_loaded_as_float32(tmp_path):
    folder = tiny.save(tiny.build("gemma3_text").bfloat16(), tmp_path / "model")
    engine = engine_for(folder)
    [[score]] = engine.score([Job((Query(Prompt.of((2, 5, 6)), ((7,),)),))], "tree")
    assert (engine.numerics.dtype, engine.numerics.eager_attention) == ("float32", True)
    assert score.totals[0] == pytest.approx(reference.Hooked(folder).forward([2, 5, 6])[0][-1, 7].item(), abs=1e-5)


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
def test_numerics_are_observed_and_refused_unless_allowed(model, monkeypatch, spoil, words):
    start = Local.__init__
    monkeypatch.setattr(Local, "__init__", lambda self, module: (spoil(module), start(self, module))[1])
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


def test_the_kernel_runs_in_a_process_that_lacks_the_package(engine, model, tmp_path):
    import nnsight
    from nnsight.intervention import serialization

    query = Query(Prompt.of((2, 5, 6, 7)), ((8, 9),), patch=Patch(1, (2,), Span(Prompt.of((2, 9, 9)), (2,)), 4))
    plan = tree.plan(Job((query,), stem=1), engine.checkpoint.width, engine.checkpoint.windows)
    arguments = ({**engine.checkpoint.layout, "dtype": "float32"}, [plan.message()], {})
    nnsight.register(kernel)
    (tmp_path / "job").write_bytes(serialization.dumps((kernel.run, arguments)))
    program = f"""
import json, sys
sys.modules["patchstudy"] = None
import nnsight, transformers
from nnsight.intervention import serialization
run, arguments = serialization.loads(open("job", "rb").read())
module = transformers.AutoModelForCausalLM.from_pretrained({str(model("gemma3_text"))!r}, attn_implementation="eager")
print(json.dumps(run(nnsight.NNsight(module), *arguments)[0]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    [there], [[here]] = plan.scores(json.loads(done.stdout)), engine.score([Job((query,), stem=1)], "tree")
    assert there.totals == pytest.approx(here.totals, abs=1e-6)
