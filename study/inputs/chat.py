"""A tokenizer's chat template, as the text that it puts around one user's turn."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING

from ..errors import Refusal

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_DAY = date(2025, 1, 1)  # some templates state the date, which must not differ between stages
_TURNS = "First line.\n\nSecond line?", "Another"


@dataclass(frozen=True)
class Frame:
    opening: str = ""  # up to the user's words, with one BOS if the tokenizer has the habit
    handover: str = ""  # from the end of those to the start of the model's own

    def holds(self, text: str, at: int) -> bool:
        """Whether a character of a framed text is the frame's own."""
        start = text.rfind(self.handover, len(self.opening))
        return at < len(self.opening) or 0 <= start <= at < start + len(self.handover)


def chat_frame(checkpoint: Checkpoint) -> Frame:
    tokenizer, name = checkpoint.tokenizer, checkpoint.source.location
    if not tokenizer.chat_template:
        raise Refusal(f"The tokenizer of {name} has no chat template. Leave out --chat, or use a chat model.")
    dated = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    template, frames = re.sub(dated, lambda call: repr(_DAY.strftime(call[2])), tokenizer.get_chat_template()), set()
    for turn in _TURNS:
        settings = {"add_generation_prompt": True, "enable_thinking": False, "chat_template": template}
        text = tokenizer.apply_chat_template([{"role": "user", "content": turn}], tokenize=False, **settings)
        frames.add(tuple(text.split(turn)))
    if len(frames) > 1 or len(parts := frames.pop()) != 2:
        raise Refusal(
            f"The chat template of {name} rewrites the user's words, so no site can be found. Leave out --chat."
        )
    adds_bos = tokenizer.bos_token and tokenizer.encode("a")[0] == tokenizer.bos_token_id
    return Frame(tokenizer.bos_token + parts[0].removeprefix(tokenizer.bos_token) if adds_bos else parts[0], parts[1])
