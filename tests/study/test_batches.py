"""The batch is chosen from the free memory, recorded, and kept when a stage is resumed."""

from dataclasses import replace

import pytest
import torch
import transformers

from patchstudy.traces import kernel, memory
from patchstudy.traces.backends.local import Local
from patchstudy.traces.engine import Engine
from patchstudy.traces.job.edits import Edit, Swap
from patchstudy.traces.job.prompts import Prompt, Span
from patchstudy.traces.job.queries import Job, Query
from patchstudy.traces.job.reads import Candidate
from patchstudy.traces.job.sites import Site
from patchstudy.traces.models import checkpoint
from patchstudy.traces.models.source import Source
from patchstudy.traces.plans import tree
from support import events, fail_on_call, load, ok, outcomes, refused, throw, tiny


@pytest.fixture
def gpu(monkeypatch):
    """Makes each engine say that it is on a GPU. Gives a function that sets the free bytes."""
    start = Engine.__init__

    def on_cuda(engine, *arguments):
        start(engine, *arguments)
        engine.numerics = replace(engine.numerics, device="cuda:0")

    monkeypatch.setattr(Engine, "__init__", on_cuda)
    return lambda free: monkeypatch.setattr(Local, "free_memory", lambda _: free)


def test_running_out_of_memory_on_a_gpu_names_a_smaller_batch_and_loses_nothing(
    tiny_passed, tiny_confirmed, gpu, monkeypatch
):
    assert (
        events(tiny_confirmed, "ended")[-1]["batch_size"]
        == load(tiny_confirmed, "confirmation").attrs["batch_size"]
        == 2
    )
    gpu(10**10)
    with monkeypatch.context() as patch:
        fail_on_call(patch, Engine, "score", [1], throw(MemoryError()))
        assert "with a batch of 6. Add --batch-size 3." in refused("confirm", "--run", tiny_passed)
    ok("confirm", "--run", tiny_passed, "--batch-size", 3)
    assert outcomes(tiny_passed)[-2:] == ["out of memory", "finished"]
    assert [event["batch_size"] for event in events(tiny_passed, "ended")[-2:]] == [6, 3]
    one, other = (load(run, "confirmation")["patched_logp"].sel(kind="cross") for run in (tiny_passed, tiny_confirmed))
    assert abs(one - other).max() < 1e-4


def test_a_resumed_stage_keeps_its_memory_unless_less_is_free(tiny_passed, gpu, monkeypatch):
    fail_on_call(monkeypatch, Engine, "score", [1, 2, 3], throw(KeyboardInterrupt()))
    for free in (10**10, 9 * 10**9, 10**6):
        gpu(free)
        refused("confirm", "--run", tiny_passed)
    assert [event["batch_bytes"] for event in events(tiny_passed, "observed")[-3:]] == [5 * 10**9, 5 * 10**9, 500_000]
    assert [event["batch_size"] for event in events(tiny_passed, "ended")[-3:]] == [6, 6, 1]


def test_the_estimate_covers_the_keys_and_values_of_a_large_model():
    shape = {"num_hidden_layers": 48, "hidden_size": 3840, "num_attention_heads": 16, "num_key_value_heads": 8}
    with torch.device("meta"):
        module = transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(head_dim=256, **shape))
    large = checkpoint.of_module(Source("large", "memory:"), module, tiny.rehearsal_tokenizer())
    prompts = [Prompt.of((*range(200), word, 5, 6)) for word in range(33)]
    edit = Edit(Site(30, (200,)), Swap(Span(prompts.pop(), (200,))))
    job = Job(tuple(Query(prompt, (Candidate("answer", (7,)),), (edit,)) for prompt in prompts), stem=200)
    plan = tree.plan(job, large.width, large.windows)
    keys_and_values = 32 * 203 * 48 * 2 * 8 * 256 * 4
    fitting = [memory.jobs_that_fit(plan, large, size, 5 * keys_and_values, 16) for size in (4, 2)]
    assert fitting == [4, 9]
    assert large.memory("bfloat16") < 0.7 * large.memory()


@pytest.mark.parametrize("said", ["CUDA error: out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"])
@pytest.mark.parametrize("engine", ["tree", "literal"])
def test_a_smaller_batch_is_advised_only_where_it_needs_less_memory(said, engine, monkeypatch):
    fail_on_call(monkeypatch, kernel, f"run_{engine}", [1], throw(RuntimeError(said)))
    message = refused("dev-gate", "--model", "rehearsal", "--engine", engine, "--batch-size", 4)
    assert message.startswith("Out of memory") and ("--batch-size" in message) == (engine == "tree")
