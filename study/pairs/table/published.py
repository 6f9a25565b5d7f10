"""The tables of EAP-IG, feature-circuits, auto-circuit and BLiMP, read as their authors' code reads them."""

from __future__ import annotations

import json
import re
from collections.abc import Hashable
from typing import Any

from patchstudy.analysis.runs.run import sha256
from patchstudy.study.errors import Refusal, refuse_any
from patchstudy.study.inputs.files import TextFile
from patchstudy.study.inputs.tables import column_name, doubled, has_header, read_sheet

from .converted import Converted, Row, unmarked
from .rows import LAYOUTS, MAX_PAIRS
from .units import differing_words, first_linked

DERIVED = "families_derived_by"  # the column that says how, where the file had no families
_EAP = ("clean", "corrupted")
_ONE_WAY = "source_to_base"
_OURS = {name for layout in LAYOUTS for name in layout} - {"family"}
Record = dict[str, Any]


def converted(file: TextFile) -> TextFile:
    """A file as a table of ours, if it is in a published layout. Any other is given back."""
    if file.text.lstrip().startswith(("{", "[{")) or file.path.suffix.lower() in (".json", ".jsonl"):
        rows, direction = _from_json(file)
        return Converted.of(file.path, _with_families(rows), direction)
    if not has_header(file, *LAYOUTS) and has_header(file, _EAP):
        return _eap(file)
    return file


def _eap(file: TextFile) -> Converted:
    """EAP-IG's CSV (Hanna, Pezzelle and Belinkov 2024), whose answers are token ids."""
    sheet = read_sheet(file, _EAP, most=MAX_PAIRS, prose=True, verbatim=True)
    refuse_any(f"{file.path} cannot be used:", [*doubled(sheet.header, _EAP), *sheet.problems])
    right, wrong = _id_columns(file, sheet.header)
    # IOI's `corrupted` has a third name, so neither answer is its own. That is why its file has `corrupted_hard`.
    is_ioi = "corrupted_hard" in sheet.header
    is_bare = not is_ioi and right.removesuffix("_idx") not in sheet.header  # no text can show whose ids they are
    rows = []
    for cells in sheet.rows.values():
        record = {name: cell for name, cell in zip(sheet.header, cells, strict=True) if name}
        row = {"base": unmarked(record.pop("clean")), "source": unmarked(record.pop("corrupted"))}
        for condition, column in (("base", right), ("source", wrong)):
            row[f"{condition}_answer_idx"] = record.pop(column)
            if column.removesuffix("_idx") in record:
                row[f"{condition}_answer_text"] = record.pop(column.removesuffix("_idx"))
        if is_bare:
            row["idx_tokenizer"] = "gpt2"
        rows.append(row | _labels(record))
    is_spaced = re.search(r"[,;] +corrupted\b", file.verbatim)  # as the header shows
    if is_spaced and rows and all(row["base"].startswith(" ") != row["source"].startswith(" ") for row in rows):
        raise Refusal(
            f"{file.path}: in every row just one of clean and corrupted begins with a space, which would reach the "
            "model. Delete any spaces after the separators."
        )
    presumes_gpt2 = is_bare and "idx_tokenizer" not in sheet.header
    return Converted.of(file.path, _with_families(rows), _ONE_WAY if is_ioi else "", presumes_gpt2)


def _id_columns(file: TextFile, header: list[str]) -> tuple[str, str]:
    """The columns with the ids of the clean prompt's answer, and of its rival."""
    for name in header:
        rival = "incorrect_idx" if name == "correct_idx" else f"corrupted_{name.removeprefix('clean_')}"
        if name.endswith("_idx") and rival in header:
            return name, rival
    raise Refusal(
        f"{file.path} has EAP-IG's columns clean and corrupted, but not two of token ids. It needs correct_idx and "
        "incorrect_idx, or a pair such as country_idx and corrupted_country_idx. If its answers lie in a metric's "
        "code, add them as base_answers and source_answers, and name its prompts base and source."
    )


def _from_json(file: TextFile) -> tuple[list[Row], str]:
    """A JSON file in any of the layouts, each of which is known by one of its keys."""
    readers = {"wrong_answers": _auto_circuit, "patch_prefix": _feature_circuits, "sentence_good": _blimp}
    records = _records(file)
    key = next((key for key in readers if key in records[0]), None)
    if not key:
        raise Refusal(f"{file.path} is JSON, but not of auto-circuit, feature-circuits or BLiMP. Save it as a table.")
    rows, problems = [], []
    for number, record in enumerate(records, 1):
        try:
            rows.append(readers[key](dict(record)))
        except ValueError as problem:
            problems.append(f"example {number} {problem}")
    if len({("source" in row, "answer" in row) for row in rows}) > 1:
        problems.append("it mixes BLiMP's one-prefix and two-prefix rows: give each kind a file")
    refuse_any(f"{file.path} cannot be used:", problems)
    # Several wrong answers are merely the clean prompt's wrong ones, as in greater-than.
    has_no_answer = key == "wrong_answers" and any(len(record[key]) > 1 for record in records)
    return rows, _ONE_WAY if has_no_answer else ""


def _records(file: TextFile) -> list[Record]:
    """The examples of a JSON file: one to a line, or in a list, or under `prompts`."""
    text = file.verbatim
    try:
        try:
            found = json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            found = [json.loads(line) for line in text.split("\n") if line.strip()]
        json.dumps(found, ensure_ascii=False).encode()  # half of a surrogate pair is no text
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{file.path} is not valid JSON, or JSON lines: {error}.") from None
    records = found.get("prompts", [found]) if isinstance(found, dict) else found
    if not (isinstance(records, list) and records and all(isinstance(record, dict) for record in records)):
        raise Refusal(f"{file.path} holds no list of examples. Give each example as a JSON object.")
    if len(records) > MAX_PAIRS:
        raise Refusal(f"{file.path} is over the limit of {MAX_PAIRS} rows. Split it into several runs.")
    return records


def _auto_circuit(record: Record) -> Row:
    """An example of auto-circuit (Miller, Chughtai and Saunders 2024), with sets of answers."""
    row = {"base": unmarked(_take(record, "clean")), "source": unmarked(_take(record, "corrupt"))}
    for column, key in (("base_answers", "answers"), ("source_answers", "wrong_answers")):
        members = record.pop(key, None)
        if not (isinstance(members, list) and all(isinstance(member, str) for member in members)):
            raise ValueError(f"has no list of texts as its {key}")
        row[column] = json.dumps(members, ensure_ascii=False)
    return row | _labels(record)


def _feature_circuits(record: Record) -> Row:
    """An example of feature-circuits (Marks et al. 2025)."""
    row = {
        "base": unmarked(_take(record, "clean_prefix")),
        "source": unmarked(_take(record, "patch_prefix")),
        "base_answer": _take(record, "clean_answer"),
        "source_answer": _take(record, "patch_answer"),
    }
    number = str(record.get("case")).partition("_")[0]
    if number in ("singular", "plural"):  # of the clean subject, by which a fitted direction is oriented
        row["base_type"] = number
    return row | _labels(record)


def _blimp(record: Record) -> Row:
    """A row of BLiMP (Warstadt et al. 2020): one prefix with two words, or two prefixes with one."""

    def prefix(key: str) -> str:
        return unmarked(_take(record, key).strip())

    def word(key: str) -> str:
        return f" {_take(record, key).strip()}"

    if record.get("one_prefix_method"):
        answers = {"base_answer": word("one_prefix_word_good"), "source_answer": word("one_prefix_word_bad")}
        row = {"base": prefix("one_prefix_prefix")} | answers
    elif record.get("two_prefix_method"):
        prompts = {"base": prefix("two_prefix_prefix_bad"), "source": prefix("two_prefix_prefix_good")}
        row = prompts | {"answer": word("two_prefix_word")}
    else:
        raise ValueError("has only whole sentences, with no prefix: score those with `patchstudy surprisal`")
    kept: Record = {key: record[key] for key in ("family", "split", "pairID") if key in record}
    return row | {"construction": _take(record, "UID")} | _labels(kept)


def _take(record: Record, key: str) -> str:
    """Remove a text from an example, and give it. Raises ValueError if there is none."""
    text = record.pop(key, None)
    if not isinstance(text, str):
        raise ValueError(f"has no text as its {key}")
    return text


def _labels(record: Record) -> Row:
    """An example's other fields, as columns. One that we would take for a prompt or an answer is renamed."""
    labels = {}
    for key, value in record.items():
        name = column_name(key)
        labels[f"published_{name}" if name in _OURS else name] = value if isinstance(value, str) else json.dumps(value)
    return labels


def _with_families(rows: list[Row]) -> list[Row]:
    """Give families to rows that have none, so that no repeated material can stand on both sides of the split."""
    if any("family" in row for row in rows):
        return rows
    # Where one answer follows both prompts, the words that differ are the paradigm's own, such as this and these.
    by_words = all("source" in row and "answer" not in row for row in rows)
    keys: dict[int, list[Hashable]] = {}
    for number, row in enumerate(rows):
        keys[number] = [_plain(row[condition]) for condition in ("base", "source") if condition in row]
        if by_words:
            keys[number].append(frozenset(map(tuple, differing_words(row["base"], row["source"]))))
    firsts = first_linked(keys)

    # Named by content, so that the order of the rows does not change the split.
    least: dict[int, str] = {}
    for number, first in firsts.items():
        base = _plain(rows[number]["base"])
        least[first] = min(base, least.get(first, base))
    rule = (
        "rows that share a prompt, or whose prompts differ in the same words"
        if by_words
        else "rows that share a prompt"
    )
    return [
        {"family": f"f{sha256(least[firsts[number]].encode())[:10]}"} | row | {DERIVED: rule}
        for number, row in enumerate(rows)
    ]


def _plain(prompt: str) -> str:
    return " ".join(prompt.casefold().split())
