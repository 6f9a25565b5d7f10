"""An example of a new change, held to plain hooks."""

from dataclasses import dataclass

from patchstudy.traces.job.edits import Change


@dataclass(frozen=True, slots=True)
class Scale(Change):
    """The new state is the recipient's, times a factor."""

    factor: float

    @staticmethod
    def compute(recipient, factor):
        return factor * recipient


def test_a_new_change_agrees_with_hooks(hold_to_hooks):
    hold_to_hooks([Scale(0.5), Scale(-2)], lambda change, states: change.factor * states)
