"""A surprisal study: its texts, and the conventions by which they are scored."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from patchstudy.analysis.stats.intervals import Rule

from ..errors import Refusal
from ..inputs.files import TextFile
from ..inputs.settings import Settings
from . import items, suites
from .text import Items, Sentence

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

USUAL_WINDOW = 2048  # at most, since eager attention's memory grows as its square


@dataclass(frozen=True)
class Design:
    study: Settings
    items: Items
    choices: dict[str, Any]
    interval_rule: Rule

    @classmethod
    def parse(cls, files: dict[str, TextFile], choices: dict[str, Any]) -> Design:
        found = items.read(files["items"], choices)
        pairing = [choices.get(name) for name in ("ambiguous", "unambiguous", "critical_region")]
        if pairing != [None] * 3:
            found = suites.pair_conditions(found, *pairing)
        return cls.of(files["study.toml"], found, choices)

    @classmethod
    def of(cls, settings: TextFile, found: Items, choices: dict[str, Any]) -> Design:
        """The design for items that have been read, named after what they hold."""
        study = Settings.parse(settings)
        if found.pairs:
            name = study.name
        elif found.suite:
            name = f"Suite “{found.suite.name}”"
        else:
            name = "Word by word"
        rule = Rule(seed=0, replicates=10_000, is_studentised=settings.rules.studentises_intervals)
        return cls(study.model_copy(update={"name": name}), found, choices, rule)

    @property
    def materials(self) -> dict[str, Any]:
        """The texts and what relates them. The texts' names are left out, since they hold their rows' numbers."""
        items = self.items
        texts = [[_places(text.sentence), text.columns, text.word_columns] for text in items.texts]
        return {"items": [texts, repr(items.pairs), repr(items.suite), items.judged]}

    def window(self, checkpoint: Checkpoint) -> tuple[int, int]:
        """The window's length in tokens, which counts any BOS, and the stride from one window to the next."""
        context, name = checkpoint.context, checkpoint.source.location
        window = self.choices.get("window") or min(context or USUAL_WINDOW, USUAL_WINDOW)
        if context and window > context:
            raise Refusal(f"--window {window} is more than the {context} positions of {name}. Lower it.")
        if (stride := self.choices.get("stride") or window // 2) >= window:
            raise Refusal(f"--stride {stride} must be less than the window, which is {window} tokens for {name}.")
        return window, stride


def _places(sentence: Sentence) -> list[Any]:
    """A sentence's text, and where its words, regions and disambiguator lie."""
    return [sentence.text, sentence.word_ends, sentence.region_ends, sentence.critical, sentence.end_marker]
