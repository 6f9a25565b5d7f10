"""The example of a new kind of study, in words_kind.py."""

import runpy
import shutil
from pathlib import Path

import pytest

from patchstudy import study
from patchstudy.analysis.results import RESULTS
from patchstudy.study.kinds import STUDY_KINDS
from patchstudy.study.measure.options import Options
from patchstudy.study.record.stages import driver, start
from patchstudy.traces.engine import Engine
from support import REHEARSAL, edit, fail_on_call, ok, outcomes, reference, refused, throw, write


@pytest.fixture
def run_words():
    Path("words").mkdir()
    write("words/study.toml", 'name = "Words"\ntime_limit_minutes = 5')
    write("words/words.txt", "queen knight zoologist")
    kind = runpy.run_path(str(shutil.copy(Path(__file__).with_name("words_kind.py"), "words/kind.py")))["WORDS"]
    request = {"run": Path("run"), "models": ["rehearsal"], "options": Options(batch_size=1)}
    yield lambda **more: driver.first_stage(start.begin(kind, start.Request(**request, **more)))
    del STUDY_KINDS["words"], RESULTS["words"]


def test_a_new_kind_is_frozen_resumed_audited_and_reported(run_words, monkeypatch):
    mine = {"words.txt": write("mine.txt", "tailor barber zoologist")}
    calls = fail_on_call(monkeypatch, Engine, "score", [3], throw(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        run_words(files=mine)
    assert Path("run/frozen/words.txt").read_text() == "tailor barber zoologist"
    result = run_words()["words"]
    assert len(calls) == 6  # three words, one of them twice, and each attempt's cross-check
    assert outcomes("run") == ["interrupted", "finished"]

    hooked = reference.Hooked(REHEARSAL)
    tokens = hooked.tokenizer.encode("The barber")
    assert result["logp"].sel(word="barber") == pytest.approx(
        hooked.forward(tokens)[0][-2, tokens[-1]].item(), abs=1e-4
    )
    assert result.attrs["evidence"] == "descriptive" and "Other materials: the words" in result.attrs["deviations"]
    assert "audit passed" in ok("audit", "run") and "zoologist" in study.report("run").read_text()
    assert "words-logp.csv" in ok("export", "run")

    edit("mine.txt", "barber", "queen")
    with pytest.raises(study.Refusal, match=r"the words: .*mine\.txt differs"):
        run_words()
    result.assign(logp=-result["logp"]).to_netcdf("run/words.nc")
    assert "a probability is above 1 at word=tailor" in refused("audit", "run")
