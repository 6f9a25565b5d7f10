"""Answers that are token ids. They mean other words to another tokenizer, so the model's must be shown to be theirs."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from patchstudy.analysis.wording.phrases import listed
from patchstudy.study.errors import Refusal
from patchstudy.study.inputs.tokens import Misaligned

from .rows import Pair

if TYPE_CHECKING:
    from patchstudy.traces.models.checkpoint import Checkpoint

_OF_GPT2 = {318: "Ġis", 389: "Ġare", 50255: "Ġgazed"}
_REMEDY = "Use the model that they were made for, or write the answers as text, in columns without _idx"
# Another tokenizer's ids would hardly ever spell only such words, or so many whole words and no fragment.
_FORMS = {
    *("he", "she", "it", "they", "him", "her", "them", "his", "its", "their", "himself", "herself", "themselves"),
    *("is", "are", "was", "were", "has", "have", "does", "do"),
}
_MANY_WORDS = 16


def are_plainly_answers(words: Collection[str]) -> bool:
    """Whether some ids, which a tokenizer spells as these words, can hardly be another tokenizer's."""
    are_words = all(re.fullmatch(r" \w+", word) for word in words)
    return are_words and (len(words) >= _MANY_WORDS or {word.strip() for word in words} <= _FORMS)


def require_gpt2s(pairs: Sequence[Pair], checkpoint: Checkpoint) -> None:
    """Refuse a published table that does not say whose ids it has, unless it and the model are plainly GPT-2's."""
    tokenizer = checkpoint.tokenizer
    ids = dict.fromkeys(token for pair in pairs for answer in pair.answers.values() for token in answer.ids)
    words = {token: tokenizer.decode([token]) if token < len(tokenizer) else "" for token in ids}
    if ids and not (_is_gpt2s(tokenizer) and are_plainly_answers(words.values())):
        model = checkpoint.source.location
        spelled = listed([f"{token} is {word!r}" for token, word in words.items()], 6)
        raise Refusal(
            f"The table does not say whose token ids its answers are. For {model}, {spelled}. If those are the "
            f"answers, add a column idx_tokenizer that holds {model} in each row. If not, use the model that the ids "
            "were made for."
        )


def require_theirs(pair: Pair, in_prompts: Collection[int], checkpoint: Checkpoint) -> None:
    """Raise Misaligned unless the pair shows that its ids are this tokenizer's.

    Its text beside them shows that, or its `idx_tokenizer`, or their being among the tokens `in_prompts`.
    """
    tokenizer = checkpoint.tokenizer
    declared = pair.others.get("idx_tokenizer", "")
    for name, answer in pair.answers.items():
        text = pair.others.get(f"{name}_answer_text" if len(pair.answers) > 1 else "answer_text", "")
        for token in answer.ids:
            if token >= min(len(tokenizer), checkpoint.vocabulary):
                raise Misaligned(f"this tokenizer has no token {token}, so the ids are another's. {_REMEDY}")
            word = tokenizer.decode([token])
            if text and not _begins_a_word(word.strip(), text):
                raise Misaligned(f"its id {token} is {word!r} here, and not of {text!r:.60}. {_REMEDY}")
            if declared and not _is_named(declared, checkpoint):
                raise Misaligned(f"its ids are those of {declared:.60}, whose tokenizer this is not. {_REMEDY}")
            if not (text or declared or token in in_prompts):
                raise Misaligned(
                    f"nothing shows that its id {token}, here {word!r}, is this tokenizer's. {_REMEDY}. "
                    "If it is, add a column idx_tokenizer with the model's name"
                )


def _begins_a_word(piece: str, text: str) -> bool:
    return bool(piece and re.search(rf"(?<!\w){re.escape(piece)}", text))


def _is_named(declared: str, checkpoint: Checkpoint) -> bool:
    """Whether a name is the model's own, or is GPT-2's while the model has that tokenizer."""
    last_part = declared.rstrip("/").rpartition("/")[2].casefold()
    if last_part in ("gpt2", "gpt-2"):
        return _is_gpt2s(checkpoint.tokenizer)
    return last_part == checkpoint.source.location.rstrip("/").rpartition("/")[2].casefold()


def _is_gpt2s(tokenizer: Any) -> bool:
    return len(tokenizer) > max(_OF_GPT2) and tokenizer.convert_ids_to_tokens([*_OF_GPT2]) == [*_OF_GPT2.values()]
