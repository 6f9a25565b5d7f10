"""`--help`: commands and flags under headings, and an example of each command."""

from dataclasses import fields
from typing import Any

from typer.core import TyperCommand, TyperGroup

from ..api import option
from ..measure.options import Options

# Each command stands under its heading, with the flags of its example.
EXAMPLES = {
    "The main path": {
        "check": "--study my-study --model openai-community/gpt2",
        "register": "--study my-study --model openai-community/gpt2 --run runs/a",
        "dev-gate": "--run runs/a",
        "confirm": "--run runs/a --site subject@2",
        "report": "runs/a",
    },
    "Search the development families": {
        "map": "--run runs/a --region end --component head",
        "explore": "--run runs/a --site subject@2 --edit mean",
        "circuit": "--run runs/a",
    },
    "Plan and change a study": {
        "init": "my-study --study pairs",
        "power": "runs/a --effect 0.5",
        "amend": 'runs/a my-next-study --reason "the model fails the long items"',
    },
    "Publish": {
        "export": "runs/a --out paper",
        "audit": "runs/a",
    },
    "Several models": {
        "panel": "--study agreement --model openai-community/gpt2 --model EleutherAI/pythia-160m",
        "compare": "runs/a runs/b --out comparison",
    },
    "Other studies": {
        "surprisal": "--items items.csv --model openai-community/gpt2",
        "address": "--model HuggingFaceTB/SmolLM2-360M",
    },
}
_OWN_FLAGS = "Options"  # the heading of any that `_FLAGS` lacks
_FLAGS = {
    "What to patch": ["site", "circuit", "steps", "edit", "dose", "to"],
    "Within a subspace": [*option.SUBSPACE, "fit_only"],
    "The study": ["model", "study", *option.MATERIALS, "facts", "wordings", *option.CHOICES],
    "Reading the items": ["lines", "sentence_column", "word_column", "group_column", "region_column"],
    "Garden paths": ["ambiguous", "unambiguous", "critical_region", "patch", "words_before"],
    "Where and how it runs": [field.name for field in fields(Options)],
}


class Group(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for heading, names in EXAMPLES.items():
            with formatter.section(heading):
                formatter.write_dl([(name, self.commands[name].get_short_help_str(200)) for name in names])


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the example, and then the flags. A command with few has them under one heading."""
        [example] = (group[str(self.name)] for group in EXAMPLES.values() if self.name in group)
        with formatter.section("Example"):
            formatter.write(f"  patchstudy {self.name} {example}\n")

        flags = self.get_params(ctx)
        heading_of = {name: heading for heading, names in _FLAGS.items() for name in names} if len(flags) > 12 else {}
        for heading in (_OWN_FLAGS, *_FLAGS):
            own = [flag for flag in flags if heading_of.get(str(flag.name), _OWN_FLAGS) == heading]
            if rows := [row for flag in own if (row := flag.get_help_record(ctx))]:
                with formatter.section(heading):
                    formatter.write_dl(rows)
