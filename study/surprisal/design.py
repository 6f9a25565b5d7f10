"""A surprisal study: its sentences, and the conventions by which they are scored."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from ..errors import Refusal
from ..inputs.files import TextFile
from ..inputs.settings import Settings
from .items import Pair, Suite, read_pairs, read_suite


@dataclass(frozen=True)
class Design:
    study: Settings
    pairs: list[Pair]
    suite: Suite | None
    bos: bool
    leading_space: bool

    @classmethod
    def parse(cls, files: dict[str, TextFile], choices: dict[str, Any]) -> Design:
        study, file = Settings.parse(files["study.toml"]), files["items"]
        pairing = choices["ambiguous"], choices["unambiguous"], choices["critical_region"]
        is_paired, suite = pairing != (None, None, None), None
        if file.text.lstrip().startswith("{"):
            suite = read_suite(file)
            pairs = suite.paired(*pairing) if is_paired else []
        elif is_paired:
            raise Refusal("--ambiguous, --unambiguous and --critical-region are only for SyntaxGym suites.")
        else:
            pairs = read_pairs(file)
        return cls(study, pairs, suite, choices["bos"], choices["leading_space"])

    @property
    def materials(self) -> dict[str, Any]:
        return {"items": [[], asdict(self.suite)] if self.suite else [[*map(asdict, self.pairs)], None]}
