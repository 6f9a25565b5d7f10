"""The README, the tutorial, the guides and the gallery, on the real models. `make test-pages` runs these.

Each page must print what it shows. With FIGURES=1 in the environment, the figures that it saves replace the manual's.
"""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support import events, ok, pages, write

STAND_INS = {
    "source .venv/bin/activate": "true",
    "make test": "true",  # which CI runs
    "make dev-gate": "make dev-gate MODEL=rehearsal",  # Gemma needs a licence, and 50 GB
}


@pytest.mark.parametrize("page", pages.TO_FOLLOW, ids=lambda page: page.stem)
def test_a_page_prints_what_it_shows(page):
    shutil.copytree(pages.DOCS, "docs")
    missing = list(pages.follow(page, STAND_INS))
    for figure in Path().glob("*.png") if os.environ.get("FIGURES") else ():
        shutil.copy(figure, pages.DOCS / "figures")
    assert missing == []


def test_the_sbatch_script_with_two_nodes_on_this_machine(monkeypatch):
    [script] = [text for language, _, text in pages.blocks(pages.DOCS / "remote.md") if "#SBATCH" in text]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        script = script.replace("29500", str(free.getsockname()[1]))
    Path(".venv/bin").mkdir(parents=True)
    write(".venv/bin/activate", f"export PATH=$PWD/.venv/bin:{Path(sys.executable).parent}:$PATH\n")
    write(".venv/bin/scontrol", "#!/bin/sh\necho 127.0.0.1\n").chmod(0o755)
    node = '"$1" --local-addr 127.0.0.1 "${@:2}"'
    write(".venv/bin/srun", f"#!/bin/bash\n{node} &\n{node} && wait $!\n").chmod(0o755)
    slurm = {"NNODES": "2", "GPUS_ON_NODE": "1", "JOB_ID": "1", "JOB_NODELIST": "here"}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ok("register", "--run", "runs/large", "--model", "rehearsal")
    subprocess.run(["bash", write("job.sh", script)], check=True, timeout=300)
    assert [event["processes"] for event in events("runs/large", "ended")] == [2, 2]
    assert "audit passed" in ok("audit", "runs/large")
