"""The edits that a patch can make. `patchstudy --help` reads this file, so it imports no library."""

from __future__ import annotations

from typing import ClassVar


class Edit(str):
    """An edit is its name, as users type it. Its class holds its wording, what it needs, and where it is idle.

    `Patches._change`, in study/pairs/queries.py, turns it into the arithmetic that `traces` runs.
    """

    noun: ClassVar[str]
    verb: ClassVar[str]  # which opens a finding, as in "Zeroing block 3's output"
    in_a_map: ClassVar[str]  # follows "Each patch", with {} for the part of the model
    meaning: ClassVar[str]  # for a methods section

    needs_source: ClassVar[bool] = False  # it carries the prompts' difference, and so is idle where they have none
    copies_donor: ClassVar[bool] = False  # token for token, so a span must be as long in both prompts
    needs_means: ClassVar[bool] = False  # which are fitted first, on other families
    has_doses: ClassVar[bool] = False
    is_ablation: ClassVar[bool] = False  # it leaves nothing of the state, and its share is of the margin

    @property
    def kind(self) -> str:
        """Its label along a result's `kind`, beside the controls."""
        return str(self)

    @property
    def label(self) -> str:
        """What a figure calls it."""
        return self.noun

    def at(self, doses: tuple[float, ...]) -> str:
        """Its noun with any doses, as in "steering at the doses 1, 2"."""
        if not doses:
            return self.noun
        return f"{self.noun} at the dose{'s' if len(doses) > 1 else ''} {', '.join(f'{dose:g}' for dose in doses)}"


class Swap(Edit):
    noun = "a swap"
    verb = "Patching"
    in_a_map = "replaced {}"
    meaning = "the recipient's state is replaced by the other prompt's unpatched state"
    needs_source = True
    copies_donor = True
    kind = "cross"
    label = "patch"


class Zero(Edit):
    noun = "zero ablation"
    verb = "Zeroing"
    in_a_map = "replaced {} with zero"
    meaning = "the recipient's state is set to zero"
    is_ablation = True


class Mean(Edit):
    noun = "mean ablation"
    verb = "Mean-ablating"
    in_a_map = "replaced {} with the mean"
    meaning = (
        "the recipient's state is replaced by the mean over other families' prompts. A span's is taken token by token, "
        "over those whose span is as long or, if there are none, over all tokens"
    )
    needs_means = True
    is_ablation = True


class Steer(Edit):
    noun = "steering"
    verb = "Steering"
    in_a_map = "steered {}"
    meaning = (
        "the dose times the mean difference between the donor's and the recipient's states, over other families' "
        "pairs, is added to the recipient's state"
    )
    needs_source = True
    needs_means = True
    has_doses = True


SWAP = Swap("swap")
ZERO = Zero("zero")
MEAN = Mean("mean")
STEER = Steer("steer")
EDITS: dict[str, Edit] = {str(edit): edit for edit in (SWAP, ZERO, MEAN, STEER)}
