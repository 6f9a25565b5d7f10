"""The edits that a patch can make. `patchstudy --help` reads this file, so it imports no library."""

from __future__ import annotations

from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from .code import Code


class Whole(StrEnum):
    """What an edit's share is of."""

    DONOR = "donor"  # the effect of the donor's whole prompt
    MARGIN = "margin"  # the baseline's margin
    GIVEN = "given"  # what the given edits changed


class Edit(str):
    """An edit is its name, as users type it. Its class holds its wording, what it needs, and where it is idle.

    `Editor.change`, in study/pairs/passes/editor.py, turns it into the arithmetic that `traces` runs.
    """

    noun: ClassVar[str]
    verb: ClassVar[str]  # which opens a finding, as in "Zeroing block 3's output"
    in_a_map: ClassVar[str]  # follows "Each patch", with {} for the part of the model
    meaning: ClassVar[str]  # for a methods section

    needs_source: ClassVar[bool] = False  # it carries the prompts' difference, and so is idle where they have none
    copies_donor: ClassVar[bool] = False  # token for token, so a span must be as long in both prompts
    needs_means: ClassVar[bool] = False  # which are fitted first, on other families
    needs_spread: ClassVar[bool] = False  # the states' SD, which is fitted with the means
    needs_keys: ClassVar[bool] = False  # the tokens that a pattern may not attend to
    of_patterns: ClassVar[bool] = False  # it can be made in an attention pattern
    needs_given: ClassVar[bool] = False  # it undoes given edits, and so is idle where they have not reached
    default_dose: ClassVar[float | None] = None  # if it has doses
    is_ablation: ClassVar[bool] = False  # it leaves nothing of the state
    changes_the_model: ClassVar[bool] = False  # so, when it is given, it is made in the donor's pass too
    share_of: ClassVar[Whole] = Whole.DONOR

    @property
    def kind(self) -> str:
        """Its label along a result's `kind`, beside the controls."""
        return str(self)

    @cached_property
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
    of_patterns = True
    kind = "cross"
    label = "patch"


class Zero(Edit):
    noun = "zero ablation"
    verb = "Zeroing"
    in_a_map = "replaced {} with zero"
    meaning = "the recipient's state is set to zero"
    is_ablation = True
    changes_the_model = True
    share_of = Whole.MARGIN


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
    changes_the_model = True
    share_of = Whole.MARGIN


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
    default_dose = 1.0


class Noise(Edit):
    noun = "noise"
    verb = "Adding noise to"
    in_a_map = "added noise to {}"
    meaning = (
        "standard normal noise, seeded by the prompt, is added to the recipient's state, times the dose and the SD of "
        "that site's entries over other families' prompts"
    )
    needs_means = True
    needs_spread = True
    default_dose = 3.0  # as in Meng et al. (2022)
    share_of = Whole.MARGIN


class Restore(Edit):
    noun = "restoration"
    verb = "Restoring"
    in_a_map = "restored {}"
    meaning = "the recipient's state is replaced by its own from a pass with no edit at all"
    needs_given = True
    of_patterns = True
    share_of = Whole.GIVEN


class Knockout(Edit):
    noun = "a knockout"
    verb = "Knocking out"
    in_a_map = "knocked the keys out of {}"
    meaning = "the attention's scores from the site's tokens to the keys are −∞ before the softmax"
    label = "knockout"
    needs_keys = True
    of_patterns = True
    changes_the_model = True
    share_of = Whole.MARGIN


class OwnEdit(Edit):
    """The user's function `name(state, donor)`."""

    code: Code
    kind = "cross"

    @classmethod
    def of(cls, code: Code) -> OwnEdit:
        edit = cls(str(code))
        edit.code = code
        vars(edit).update(
            noun=f"the function {code.function}",
            label=f"function {code.function}",
            verb=f"Applying {code.function} to",
            in_a_map=f"applied {code.function} to {{}}",
            meaning=f"the recipient's state is replaced by what {code.described} makes of it and of any donor's",
        )
        return edit

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OwnEdit) and self.code == other.code

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.code)


SWAP = Swap("swap")
ZERO = Zero("zero")
MEAN = Mean("mean")
STEER = Steer("steer")
EDITS: dict[str, Edit] = {
    str(edit): edit for edit in (SWAP, ZERO, MEAN, STEER, Noise("noise"), Restore("restore"), Knockout("knockout"))
}
