"""CausalGym's published files (Arora, Jurafsky and Potts 2024), as a table of pairs."""

from __future__ import annotations

from pathlib import Path

import pydantic

from patchstudy.study.errors import Refusal
from patchstudy.study.inputs.files import MAX_LARGE_BYTES, TextFile

from .converted import Converted, unmarked
from .rows import COLUMNS

_FILES = {"train": "train", "dev": "development", "test": "confirmation"}


class _Example(pydantic.BaseModel):
    base: list[str]
    src: list[str]
    base_type: str
    src_type: str
    base_label: str
    src_label: str
    task: str


def read(folder: Path) -> Converted:
    """Make one table of the examples in train, dev and test, in that order.

    A pair and its reversal are a family, named after the first.
    """
    if not (folder / "dev.json").exists():
        raise Refusal(
            f"{folder} is a folder without CausalGym's dev.json. Give --pairs a table, or a folder of train.json, "
            "dev.json and test.json. A study's folder goes after --study."
        )
    columns = [*COLUMNS, "construction", "split", "base_type", "source_type"]
    rows = []
    for name, split in _FILES.items():
        families: dict[tuple[str, ...], str] = {}
        path = folder / f"{name}.json"
        for number, example in enumerate(_examples(path) if path.exists() else []):
            either_way_round = sorted(["".join(example.base), "".join(example.src)])
            family = families.setdefault((example.task, *either_way_round), f"{example.task}/{name}/{number}")
            prompts = _marked(example.base, example.src), _marked(example.src, example.base)
            labels = example.base_label, example.src_label
            cells = [family, *prompts, *labels, example.task, split, example.base_type, example.src_type]
            rows.append(dict(zip(columns, cells, strict=True)))
    if not rows:
        raise Refusal(f"{folder} has no examples in its files.")
    return Converted.of(folder, rows)


def _examples(path: Path) -> list[_Example]:
    """Read one of CausalGym's files. Refuses anything else."""
    try:
        examples = pydantic.TypeAdapter(list[_Example]).validate_json(TextFile.read(path, MAX_LARGE_BYTES).verbatim)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"[{part!r}]" for part in first["loc"])
        raise Refusal(f"{path} is not a list of CausalGym's examples: {where} {first['msg']}.") from None
    for number, example in enumerate(examples):
        if len(example.base) != len(example.src):
            raise Refusal(f"{path}: in example {number}, base and src have different numbers of spans.")
    return examples


def _marked(spans: list[str], others: list[str]) -> str:
    """Join a prompt's spans, marking each as a region: {span0:text}. `others` are the other prompt's spans.

    A span that is empty in either prompt has no last token to exchange, so it is no region.
    """
    text = ""
    for index, (span, other) in enumerate(zip(spans, others, strict=True)):
        literal = unmarked(span)
        text += f"{{span{index}:{literal}}}" if span.strip() and other.strip() else literal
    return text
