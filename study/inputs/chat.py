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
_TURNS = "First line.\n\nSecond line?", "Another"  # a usable template frames both alike
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")  # as in strftime_now("%d %b %Y")
_REASONING = r"(?:think|thought|reason)"
_OPENING_TAG = re.compile(rf"<(?P<name>[\w:]*{_REASONING}\w*)>\s*$", re.IGNORECASE)  # as in <think>
# As in </think>, [/THINK], <|END_THINKING|>, /no_think, and the end of Gemma 4's channel of thought.
_CLOSING = re.compile(rf"(?:[<\[]/|end_|/no_?)[\w:]*{_REASONING}|<channel\|>", re.IGNORECASE)
_FINAL_CHANNEL = "<|channel|>final<|message|>"  # gpt-oss reasons unless it is handed this


@dataclass(frozen=True)
class Frame:
    opening: str = ""  # up to the user's words, with one BOS if the tokenizer has the habit
    handover: str = ""  # from the end of those to the start of the model's own
    closes_reasoning: bool = False  # the template would have had the model reason first

    def holds(self, text: str, at: int) -> bool:
        """Whether a character of a framed text is the frame's own."""
        start = text.rfind(self.handover, len(self.opening))
        return at < len(self.opening) or 0 <= start <= at < start + len(self.handover)


def chat_frame(checkpoint: Checkpoint) -> Frame:
    """Find what the chat template puts before and after a user's words. Refuses a template that rewrites them."""
    tokenizer = checkpoint.tokenizer
    name = checkpoint.source.location
    if not tokenizer.chat_template:
        raise Refusal(f"The tokenizer of {name} has no chat template. Leave out --chat, or use a chat model.")
    template = _DATE_CALL.sub(lambda call: repr(_DAY.strftime(call["format"])), tokenizer.get_chat_template())
    settings = {"add_generation_prompt": True, "enable_thinking": False, "chat_template": template}
    frames = []
    for turn in _TURNS:
        text = tokenizer.apply_chat_template([{"role": "user", "content": turn}], tokenize=False, **settings)
        frames.append(tuple(text.split(turn)))
    if len(set(frames)) > 1 or len(frames[0]) != 2:
        raise Refusal(
            f"The chat template of {name} rewrites the user's words, so no site can be found. Leave out --chat."
        )
    opening, handover = frames[0]
    adds_bos = tokenizer.bos_token and tokenizer.encode("a")[0] == tokenizer.bos_token_id
    if adds_bos:
        opening = tokenizer.bos_token + opening.removeprefix(tokenizer.bos_token)
    closing = _to_skip_reasoning(handover, template, name)
    return Frame(opening, handover + closing, bool(closing))


def _to_skip_reasoning(handover: str, template: str, name: str) -> str:
    """What must follow a handover for the model's next words to be its answer. Refuses a block that it cannot close."""
    if _FINAL_CHANNEL in template and handover.endswith("<|start|>assistant"):
        return _FINAL_CHANNEL
    if tag := _OPENING_TAG.search(handover):
        return f"\n</{tag['name']}>\n\n"
    after_any_closing = _CLOSING.split(handover)[-1]
    if re.search(_REASONING, after_any_closing, re.IGNORECASE):
        raise Refusal(
            f"The chat template of {name} opens a reasoning block ({handover!r:.80}) that patchstudy cannot close, "
            "so the answer would be scored as a thought. Leave out --chat, or use another model."
        )
    return ""
