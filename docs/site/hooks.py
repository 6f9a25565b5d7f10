"""What `make docs` adds to the written pages: the generated ones, and the files outside docs/ that they link to."""

from __future__ import annotations

import os
import re
import runpy
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

DOCS = Path(__file__).parents[1]
ROOT = DOCS.parent
BESIDE_THE_DOCS = {"README.md": "start.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_files(files: Files, config: Any) -> Files:
    reference = runpy.run_path(str(DOCS / "site" / "reference.py"))
    for name in ("commands", "api", "architectures"):
        files.append(File.generated(config, f"{name}.md", content=reference[name]()))
    for name, page in BESIDE_THE_DOCS.items():
        files.append(File.generated(config, page, abs_src_path=str(ROOT / name)))
    for file in files.documentation_pages():
        if file.abs_src_path:
            file.content_string = _relinked(file, files, config)
    return files


def _relinked(page: File, files: Files, config: Any) -> str:
    """A page whose links, which are written for the repository, lead to the same files in the site.

    One to a missing file is left for MkDocs to refuse.
    """
    folder = Path(str(page.abs_src_path)).parent

    def in_the_site(link: re.Match[str]) -> str:
        target = (folder / link[0]).resolve()
        if not target.is_file():
            return link[0]
        name = target.relative_to(ROOT).as_posix()
        if target.is_relative_to(DOCS) and target.suffix != ".py":
            name = name.removeprefix("docs/")
        elif name in BESIDE_THE_DOCS:
            name = BESIDE_THE_DOCS[name]
        elif not files.get_file_from_path(name := f"source/{name}.txt"):  # which a browser shows
            files.append(File.generated(config, name, content=target.read_text().encode("utf-8-sig")))
        return os.path.relpath(name, Path(page.src_uri).parent)

    return _LINK.sub(in_the_site, page.content_string)
