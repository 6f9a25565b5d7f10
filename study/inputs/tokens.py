"""From text to tokens, refusing every way in which the two can fail to line up."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from patchstudy.traces.job.prompts import Prompt

from ..errors import refuse_any
from .chat import Frame, chat_frame

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

MAX_PROMPT = 50_000  # characters


class Misaligned(Exception):
    """One problem with one prompt. Callers gather these, and report them together."""


class SpansTheJoin(Misaligned):
    """A text's last token changes when its continuation follows."""


@dataclass(frozen=True)
class Encoded:
    """A text with its tokens."""

    text: str
    prompt: Prompt
    offsets: list[tuple[int, int]]  # each token's characters

    def covering(self, start: int, stop: int) -> range:
        """The tokens that spell text[start:stop] and, but for white space, nothing else."""
        inside = [index for index, (begin, end) in enumerate(self.offsets) if end > start and begin < min(stop, end)]
        if not inside:
            raise Misaligned(f"the tokenizer drops {self.text[start:stop]!r}")
        spelled = self.text[self.offsets[inside[0]][0] : self.offsets[inside[-1]][1]]
        if spelled.strip() != self.text[start:stop].strip():
            raise Misaligned(
                f"the tokenizer merges {self.text[start:stop]!r} with its neighbour into {spelled!r}; "
                "it must be a token of its own"
            )
        return range(inside[0], inside[-1] + 1)

    def first_token(self, start: int, whole: bool = True) -> int | None:
        """Find the token that begins text[start:]. If `whole`, gives None where it begins in the text before."""
        first = next((index for index, (_, end) in enumerate(self.offsets) if end > max(start, 0)), None)
        if first is None or (whole and self.text[self.offsets[first][0] : start].strip()):
            return None
        return first

    def last_token(self, stop: int, whole: bool = True) -> int:
        """Find the token that ends text[:stop]. If `whole`, raises Misaligned where it runs on into the next text."""
        last = max(index for index, (begin, end) in enumerate(self.offsets) if begin < min(stop, end))
        start, end = self.offsets[last]
        if whole and self.text[stop:end].strip():
            raise Misaligned(f"the site's token, {self.text[start:end]!r}, runs on into the text after it")
        return last


class Encoder:
    def __init__(
        self, checkpoint: Checkpoint, lead: tuple[int, ...] | None = None, chat: bool = False, windows: bool = False
    ) -> None:
        """Prepare to tokenize texts for a model.

        `lead` replaces the tokenizer's own special tokens. With `chat`, the caller's texts hold the `frame`.
        With `windows` a text may be of any length, since the caller will cut it up.
        """
        self.most_characters = math.inf if windows else MAX_PROMPT
        self.most_tokens = None if windows else checkpoint.context
        self.frame = chat_frame(checkpoint) if chat else Frame()
        self.lead = () if chat else lead  # a chat's frame holds any BOS
        self.checkpoint = checkpoint
        self.tokenizer = checkpoint.tokenizer
        self.special = set(self.tokenizer.all_special_ids)
        self.positions: dict[int, tuple[int, ...]] = {}  # shared between prompts, to keep large studies small
        self.ready: dict[str, tuple[list[int], list[tuple[int, int]]]] = {}

    def prepare(self, texts: Iterable[str]) -> None:
        """Tokenize, in one call and once each, the texts that are about to be encoded."""
        batch = [text for text in dict.fromkeys(texts) if len(text) <= self.most_characters] or [""]
        options = {"return_offsets_mapping": True, "return_attention_mask": False, "return_token_type_ids": False}
        found = self.tokenizer(batch, add_special_tokens=self.lead is None, **options)
        ids_and_offsets = zip(found["input_ids"], found["offset_mapping"], strict=True)
        self.ready = dict(zip(batch, ids_and_offsets, strict=True))

    def encode(self, text: str) -> Encoded:
        """Tokenize a text. Raises Misaligned if the model could not read it as it was written."""
        if len(text) > self.most_characters:
            raise Misaligned(f"the prompt is over the limit of {MAX_PROMPT:,} characters")
        if text not in self.ready:
            self.prepare([text])
        ids, offsets = self.ready[text]
        lead = self.lead or ()
        tokens = (*lead, *ids)
        offsets = [(0, 0)] * len(lead) + offsets
        if not tokens:
            raise Misaligned("the tokenizer gives no tokens: are its files missing?")
        self._require_no_special_token(text, tokens, offsets)
        if max(tokens) >= self.checkpoint.vocabulary:
            raise Misaligned("the tokenizer has tokens that the model lacks: they do not belong together")
        if self.most_tokens and len(tokens) > self.most_tokens:
            raise Misaligned(f"the prompt is longer than the model's {self.checkpoint.context} positions")
        if len(tokens) not in self.positions:
            self.positions[len(tokens)] = tuple(range(len(tokens)))
        return Encoded(text, Prompt(tokens, self.positions[len(tokens)]), offsets)

    def _require_no_special_token(self, text: str, tokens: tuple[int, ...], offsets: list[tuple[int, int]]) -> None:
        """Raise Misaligned for any special token but an added first one, and those of a chat's frame."""
        suspects = tokens[:1] if self.special.isdisjoint(tokens[1:]) else tokens  # the usual case, kept quick
        for index, token in enumerate(suspects):
            if token not in self.special:
                continue
            start, stop = offsets[index]
            is_added_lead = index == 0 and (start, stop) == (0, 0)
            if not is_added_lead and not self.frame.holds(text, start):
                raise Misaligned(
                    f"{text[start:stop] or 'the tokenizer'!r} gives the special token "
                    f"{self.tokenizer.decode([token])!r} inside the prompt"
                )

    def continuation(self, prompt: Encoded, text: str) -> tuple[int, ...]:
        """Give the tokens that a text adds to a prompt. Raises SpansTheJoin if it changes the prompt's own."""
        whole = self.encode(prompt.text + text).prompt.tokens
        start = prompt.prompt.tokens
        if whole[: len(start)] != start or len(whole) == len(start):
            raise SpansTheJoin(f"a token spans the join of {prompt.text[-12:]!r} and {text!r}")
        return whole[len(start) :]

    def continuation_apart(self, prompt: Encoded, text: str) -> tuple[int, ...]:
        """The text's tokens by itself, with no space before it, for where a token would span the join."""
        whole = self.tokenizer.decode(self.encode(prompt.text + text).prompt.tokens)
        # Some tokenizers put a space before every text. Then the text follows an anchor, whose tokens are dropped.
        for anchor in ("", "\n", "¶"):
            head, both = self.tokenizer([anchor, anchor + text], add_special_tokens=False)["input_ids"]
            tokens = tuple(both[len(head) :])
            if tokens and self.tokenizer.decode(prompt.prompt.tokens + tokens) == whole:
                return tokens
        raise Misaligned(f"a token spans the join of {prompt.text[-12:]!r} and {text!r}, which cannot be parted")

    def refuse(self, problems: list[str]) -> None:
        """Refuse with all these problems of alignment, if there are any."""
        location = self.checkpoint.source.location
        refuse_any(
            f"The prompts do not align with the tokenizer of {location}. Reword them, or use another model:", problems
        )

    def pieces(self, tokens: tuple[int, ...]) -> list[str]:
        return pieces(self.tokenizer, tokens)


def pieces(tokenizer: Any, tokens: Sequence[int]) -> list[str]:
    """What each token adds to the text. A character of several tokens stands at the last of them.

    Decoding each by itself would lose its space in some tokenizers, and break such characters.
    """
    found = []
    start = 0  # the first token that has added nothing yet
    for stop in range(1, len(tokens) + 1):
        context = max(0, start - 4)
        before = tokenizer.decode(tokens[context:start])
        through = tokenizer.decode(tokens[context:stop])
        is_mid_character = through.endswith("\ufffd")
        if is_mid_character and stop - start < 8 and stop < len(tokens):
            found.append("")
        else:
            found.append(through[len(before) :])
            start = stop
    return found
