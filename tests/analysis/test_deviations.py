"""A deviation's code, and not its sentence, says what it means."""

import pytest

from patchstudy import analysis
from patchstudy.analysis import deviations
from patchstudy.analysis.deviations import Code, Deviation, Severity
from support import stored_runs


def stored_and_read(*found):
    return deviations.of(deviations.as_attrs(found))


def test_a_note_spoils_nothing_whatever_its_first_words():
    note = deviations.note("Confirmation families are listed in the appendix")
    assert stored_and_read(note) == [note] and not deviations.spoil([note])


def test_a_second_look_spoils_however_it_is_worded():
    assert deviations.spoil(stored_and_read(deviations.note("All is well"), Deviation(Code.SECOND_LOOK, "Seen")))


def test_codes_stay_with_their_sentences_when_one_is_repeated_or_has_two_lines():
    changed = deviations.other_study("Another study", ["contrasts.mine: added", "layer: 3 → 4"])
    note, first, last = stored_and_read(deviations.note("one\ntwo"), changed, changed, deviations.warning("mind"))
    assert (note.text, note.code) == ("one two", Code.NOTE)
    assert first == changed and first.about == ("contrasts", "layer")
    assert last.severity is Severity.WARNING


def test_none_are_stored_as_none():
    assert deviations.as_attrs([])["deviations"] == "none" and stored_and_read() == []


@pytest.mark.parametrize(
    ("sentence", "severity"),
    [
        ("Confirmation families were scored before", Severity.SPOILS),
        ("Reduced precision: bfloat16", Severity.SPOILS),
        ("Warning: the random patch is as large", Severity.WARNING),
        ("The gate asks for 1.0% of the prompts", Severity.DISCLOSED),
    ],
)
def test_an_older_format_is_read_by_its_sentences(sentence, severity):
    [found] = deviations.of({"deviations": sentence})
    assert found.severity is severity


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_rehearsal_is_still_known_for_one(version):
    stored_runs(version)
    assert deviations.REHEARSAL in deviations.of(analysis.open_run("v4").patching.attrs)
