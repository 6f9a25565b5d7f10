import gc
import os
import shutil

# Before nnsight is imported: its default host is the public service.
os.environ["NDIF_HOST"] = "http://127.0.0.1:9"
os.environ.pop("NDIF_API_KEY", None)
os.environ.pop("PATCHSTUDY_DEBUG", None)

import filelock
import pytest
from hypothesis import settings

from support import HYPOTHESES, append, ok, pairs_study, small_study, tiny, tiny_study

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    import nnsight

    gc.set_threshold(20_000, 10, 200)  # as the command does
    # In pyproject.toml this filter would import nnsight before the host is set.
    config.addinivalue_line("filterwarnings", "error::nnsight.NNsightDeprecationWarning")
    assert os.environ["NDIF_HOST"] == nnsight.CONFIG.API.HOST


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_checkout(tmp_path_factory):
    """Shared runs move runs/latest too."""
    os.chdir(tmp_path_factory.mktemp("shared"))
    os.environ["PATCHSTUDY_LEDGER"] = str(tmp_path_factory.mktemp("ledger"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))  # where trusted code is noted


@pytest.fixture(scope="session", autouse=True)
def _without_waiting_for_the_disk():
    """Only a power cut could tell. Tests that start other processes still sync."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture(scope="module", autouse=True)
def _own_ledger(tmp_path_factory):
    """A module's shared runs must not be second looks at another module's."""
    os.environ["PATCHSTUDY_LEDGER"] = str(tmp_path_factory.mktemp("ledger"))


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATCHSTUDY_LEDGER", str(tmp_path_factory.mktemp("ledger")))
    gc.collect()
    gc.freeze()  # each stage ends with a collection, which would otherwise rescan all of torch


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(steps)` calls that function in the first test to ask, and gives later ones a copy of its files and ledger.

    Call it before a test has written anything.
    """
    kept = {}

    def take(steps):
        places = {"files": os.curdir, "ledger": os.environ["PATCHSTUDY_LEDGER"]}
        if steps in kept:
            for name, place in places.items():
                shutil.copytree(kept[steps] / name, place, symlinks=True, dirs_exist_ok=True)
            return
        steps()
        kept[steps] = tmp_path_factory.mktemp("once")
        for name, place in places.items():
            shutil.copytree(place, kept[steps] / name, symlinks=True)

    return take


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny model with random weights, by architecture."""
    root = tmp_path_factory.mktemp("models")

    def folder(name="llama"):
        if not (root / name).exists():
            tiny.save(tiny.build(name), root / name)
        return root / name

    return folder


@pytest.fixture(scope="session")
def _shallow(tmp_path_factory):
    root = tmp_path_factory.mktemp("shallow")
    tiny.save(tiny.build("llama", num_hidden_layers=4), root / "llama")
    tiny.save(tiny.build("gpt2", n_layer=4), root / "gpt2")
    return root


@pytest.fixture(scope="module")
def shallow_model(_shallow):
    """As `model`, for llama and gpt2, with four blocks. Both stay loaded, so no stage loads them."""
    from patchstudy import study

    held = [study.load_model(folder) for folder in _shallow.iterdir()]
    yield lambda name="llama": _shallow / name
    held.clear()


@pytest.fixture(scope="session")
def twins(tmp_path_factory):
    """Two more models that pass the gate, and do not count as rehearsals."""
    return [tiny.nudged_rehearsal(tmp_path_factory.mktemp("twin"), seed) for seed in (1, 2)]


@pytest.fixture(scope="session")
def _confirmed(tmp_path_factory):
    run = tmp_path_factory.mktemp("confirmed") / "run"
    ok("dev-gate", "--run", run, "--model", "rehearsal")
    shutil.copytree(run, run.with_name("passed"))
    ok("confirm", "--run", run)
    return run


@pytest.fixture
def confirmed(_confirmed, tmp_path):
    """A rehearsal run, gated and confirmed."""
    return shutil.copytree(_confirmed, tmp_path / "confirmed")


@pytest.fixture
def passed(_confirmed, tmp_path):
    """The same run, before confirmation."""
    return shutil.copytree(_confirmed.with_name("passed"), tmp_path / "passed")


@pytest.fixture(scope="session")
def _tiny_confirmed(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiny")
    ok("dev-gate", "--run", root / "run", "--study", tiny_study(root / "study", 12), "--model", "rehearsal")
    shutil.copytree(root / "run", root / "passed")
    ok("confirm", "--run", root / "run")
    return root


@pytest.fixture
def tiny_confirmed(_tiny_confirmed, tmp_path):
    """As `confirmed`, with as many families and batches, but a quarter of the prompts."""
    return shutil.copytree(_tiny_confirmed / "run", tmp_path / "confirmed")


@pytest.fixture
def tiny_passed(_tiny_confirmed, tmp_path):
    return shutil.copytree(_tiny_confirmed / "passed", tmp_path / "passed")


@pytest.fixture(scope="session")
def _failed(tmp_path_factory, model):
    run = tmp_path_factory.mktemp("failed") / "run"
    ok("dev-gate", "--run", run, "--model", model())
    return run


@pytest.fixture
def failed(_failed, tmp_path):
    """A run whose one model failed the gate."""
    return shutil.copytree(_failed, tmp_path / "failed")


@pytest.fixture
def small_failed(model):
    """The same for a study of one construction, which maps quickly."""
    ok("dev-gate", "--run", "failed", "--study", small_study("small", "passive"), "--model", model())
    return "failed"


@pytest.fixture(scope="session")
def geographer(tmp_path_factory):
    """Trained once for all workers."""
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "geographer"
    with filelock.FileLock(folder.with_suffix(".lock")):
        return folder if folder.exists() else tiny.geographer(folder)


@pytest.fixture(scope="session")
def _addressed(tmp_path_factory, geographer):
    run = tmp_path_factory.mktemp("addressed") / "run"
    ok("address", "--run", run, "--model", geographer, "--entity-splice")
    return run


@pytest.fixture
def addressed(_addressed, tmp_path):
    return shutil.copytree(_addressed, tmp_path / "addressed")


@pytest.fixture(scope="session")
def _paired(tmp_path_factory, model):
    root = tmp_path_factory.mktemp("paired")
    append(pairs_study(root / "study") / "study.toml", HYPOTHESES)
    ok("register", "--run", root / "run", "--study", root / "study", "--model", model())
    ok("dev-gate", "--run", root / "run")
    ok("map", "--run", root / "run", "--region", "subject", "--region", "end")
    ok("confirm", "--run", root / "run", "--site", "subject@2", "--site", "end@4.1")
    return root


@pytest.fixture
def paired(_paired, tmp_path):
    """A run of minimal pairs, with hypotheses: registered, gated, mapped and confirmed."""
    return shutil.copytree(_paired, tmp_path / "paired") / "run"
