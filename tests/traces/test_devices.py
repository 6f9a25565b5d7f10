"""Devices, their memory, and a model on several of them."""

import pytest
import torch

from patchstudy.traces import crosscheck, devices
from patchstudy.traces.backends.local import Local
from patchstudy.traces.engine import Engine
from patchstudy.traces.job.edits import Edit, NormMatched, RandomDirection, Swap, Toward
from patchstudy.traces.job.prompts import Prompt, Span
from patchstudy.traces.job.queries import Job, Query
from patchstudy.traces.job.reads import Candidate, Capture, Distribution, Odds, Probe
from patchstudy.traces.job.sites import Site
from patchstudy.traces.models import weights
from patchstudy.traces.models.checkpoint import read_checkpoint
from patchstudy.traces.models.source import resolve
from support import cards, invoke, load, refused, small_study, tiny, write

RECIPIENT, DONOR, THIRD = (Prompt.of((2, 9, 8, word, 6, 7, 5, 4)) for word in (10, 11, 12))
READS = Candidate("a", (13, 14)), Candidate("b", (15,)), Probe("p", 5, 3), Distribution(), Capture(Site(5, (6,)))
SWAP = Swap(Span(DONOR, (4,)))


def with_controls(at):
    swap = Swap(Span(DONOR, (at,)))
    return swap, NormMatched(swap, RandomDirection(3)), NormMatched(swap, Toward(Span(THIRD, (4,))))


EDITS = [
    [Edit(Site(layer, (at,)), with_controls(at)[kind]) for layer, at in sites]
    for sites in ([], [(1, 4)], [(6, 4)], [(1, 4), (5, 6)])
    for kind in range(3)
]
EDITS += [[Edit(Site(6, (4,), "head", 1), NormMatched(SWAP, RandomDirection(3)))]]
JOB = Job(tuple(Query(RECIPIENT, READS, tuple(edits)) for edits in EDITS), stem=2)


@pytest.fixture
def on_two_cards(tmp_path, monkeypatch):
    """A backend on simulated cards, its checkpoint, and the job's scores on the CPU."""
    monkeypatch.setattr("patchstudy.traces.kernel.TRIM_FROM", 0)
    source = resolve(str(tiny.save(tiny.build("gemma3_text", tie_word_embeddings=False), tmp_path / "model")))
    checkpoint = read_checkpoint(source)
    [expected] = Engine(checkpoint, Local.load(checkpoint, "cpu")).score([JOB], "literal")
    return Local(cards.spread(weights.load(source, "cpu")), checkpoint), checkpoint, expected


def assert_alike(scores, expected):
    for one, other in zip(scores, expected, strict=True):
        assert max(crosscheck.largest_gap(scale, one, other) for scale in crosscheck.Scale) < 1e-4


@pytest.mark.parametrize("method", ["tree", "literal"])
def test_no_tensor_is_on_the_wrong_card(on_two_cards, method):
    backend, checkpoint, expected = on_two_cards
    with cards.Cards():
        engine = Engine(checkpoint, backend)
        assert engine.numerics.device == "cuda:0, cuda:1"
        assert_alike(engine.score([JOB], method)[0], expected)
        odds = Job((Query(RECIPIENT, (Odds("odds", 5, 6),), (Edit(Site(6, (4,), "mlp"), SWAP),)),))
        assert_alike(engine.score([odds], method)[0], engine.score([odds], "literal")[0])
        assert backend.fingerprint()
        with pytest.raises(RuntimeError, match="met tensors on"):
            backend.module.lm_head.weight + torch.ones(32)


def test_a_sandbox_that_puts_a_cache_on_its_first_card_is_sent_none(on_two_cards):
    def as_in_ndif(_module, _args, kwargs):
        for layer in getattr(kwargs.get("cache") or kwargs.get("past_key_values"), "layers", []):
            if layer.is_initialized:
                layer.keys, layer.values = layer.keys.to("cuda:0"), layer.values.to("cuda:0")

    backend, checkpoint, expected = on_two_cards
    for block in backend.module.model.layers:
        block.register_forward_pre_hook(as_in_ndif, with_kwargs=True)
    with cards.Cards():
        engine = Engine(checkpoint, backend)
        with pytest.raises(RuntimeError, match="met tensors on"):
            engine.score([JOB], "tree")
        backend.is_remote = True
        assert_alike(engine.score([JOB], "tree")[0], expected)


def test_mps_falls_back_to_the_cpu_and_says_so():
    result = invoke("dev-gate", "--study", small_study("study"), "--model", "rehearsal", "--device", "mps")
    assert "so the CPU is used" in result.stderr and load("runs/latest", "development").attrs["numerics"].endswith(
        "cpu"
    )


def test_a_limit_on_one_device_keeps_the_others(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(devices, "free_memory", lambda device: 1000)
    assert devices.budget({0: "70GiB"}) == {0: "70GiB", 1: 900, "cpu": 900}
    assert "names GPU 2" in refused("dev-gate", "--model", "rehearsal", "--device-map", "auto", "--max-memory", "2=1GB")


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "used"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
    ids=["version 2", "version 1"],
)
def test_the_memory_check_respects_a_cgroup(tmp_path, monkeypatch, membership, folder, limit, used):
    (tmp_path / folder / "step").mkdir(parents=True)
    for group, most in ((folder, 600_000_000), (f"{folder}/step", "max")):
        write(f"{group}/{limit}", f"{most}\n")
        write(f"{group}/memory.stat", f"{used} 100000000\nfile 400000000\n")
    monkeypatch.setattr(devices, "CGROUPS", tmp_path)
    monkeypatch.setattr(devices, "PROCESS_CGROUPS", write("membership", f"3:cpu:/other\n{membership}\n"))
    assert "cpu has 0.5 GB free" in refused("dev-gate", "--model", "rehearsal", "--device", "cpu")
