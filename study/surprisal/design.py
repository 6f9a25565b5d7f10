"""A surprisal study: its texts, and the conventions by which they are scored."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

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

    @classmethod
    def parse(cls, files: dict[str, TextFile], choices: dict[str, Any]) -> Design:
        found = items.read(files["items"], choices)
        pairing = [choices.get(name) for name in ("ambiguous", "unambiguous", "critical_region")]
        if pairing != [None] * 3:
            found = suites.paired(found, *pairing)
        return cls.of(files["study.toml"], found, choices)

    @classmethod
    def of(cls, settings: TextFile, found: Items, choices: dict[str, Any]) -> Design:
        study = Settings.parse(settings)
        name = study.name if found.pairs else f"Suite “{found.suite.name}”" if found.suite else "Word by word"
        return cls(study.model_copy(update={"name": name}), found, choices)

    @property
    def materials(self) -> dict[str, Any]:
        """Without the texts' names, which hold their rows' numbers."""
        own = self.items
        texts = [[_places(text.sentence), text.columns, text.word_columns] for text in own.texts]
        return {"items": [texts, repr(own.pairs), repr(own.suite), own.judged]}

    def window(self, checkpoint: Checkpoint) -> tuple[int, int]:
        """In tokens, any BOS among them, and its stride."""
        context, name = checkpoint.context, checkpoint.source.location
        window = self.choices.get("window") or min(context or USUAL_WINDOW, USUAL_WINDOW)
        if context and window > context:
            raise Refusal(f"--window {window} is more than the {context} positions of {name}. Lower it.")
        if (stride := self.choices.get("stride") or window // 2) >= window:
            raise Refusal(f"--stride {stride} must be less than the window, which is {window} tokens for {name}.")
        return window, stride


def _places(sentence: Sentence) -> list[Any]:
    return [sentence.text, sentence.word_ends, sentence.region_ends, sentence.critical, sentence.end_marker]
