"""A cluster's file system may have no locks, and may not sync a folder."""

import errno
import fcntl
import os
import shutil
import stat
import subprocess
import sys

import pytest

from patchstudy.analysis.runs.history import Disclosed
from patchstudy.study.errors import Refusal
from patchstudy.study.record.folder import lock
from patchstudy.study.record.folder.run_folder import RunFolder
from support import events, load, ok, refused, throw, write


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK], ids=["Lustre", "NFS"])
def _without_locks(request, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: throw(OSError(request.param, "no locks"))())
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)


@pytest.mark.usefixtures("_without_locks")
def test_a_live_process_holds_its_run_and_one_killed_on_another_node_does_not(tiny_passed):
    lease = tiny_passed / ".lease"
    with lock.Lock(tiny_passed):
        assert str(lease) in refused("confirm", "--run", tiny_passed)
        left = lease.read_text()
    assert os.uname().nodename in left
    write(lease, left.replace(os.uname().nodename, "another-node"))
    ok("confirm", "--run", tiny_passed)
    assert not lease.exists()


@pytest.mark.usefixtures("_without_locks")
def test_a_process_whose_lease_was_taken_writes_no_more(tiny_passed):
    folder = RunFolder(tiny_passed)
    with folder.locked():
        lease = tiny_passed / ".lease"
        taken = lease.read_text().replace(os.uname().nodename, "another-node")
        lease.unlink()
        write(lease, taken)
        with pytest.raises(Refusal, match="lost its hold"):
            folder.append(Disclosed(reason="too late", source=""))
    assert not events(tiny_passed, "disclosed")


def test_a_folder_that_cannot_be_synced(tiny_passed, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    ok("confirm", "--run", tiny_passed)
    assert "audit passed" in ok("audit", tiny_passed)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="this needs LD_PRELOAD and a C compiler")
def test_netcdf_is_written_and_read_where_the_c_library_has_no_locks(tiny_passed):
    shim = write("shim.c", "#include <errno.h>\nint flock(int file, int how) { errno = ENOLCK; return -1; }\n")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", shim.with_suffix(".so"), shim], check=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HDF5")}
    command = [sys.executable, "-m", "patchstudy.study", "confirm", "--run", tiny_passed, "--then", "audit"]
    subprocess.run(command, env=environment | {"LD_PRELOAD": str(shim.with_suffix(".so"))}, check=True)
    assert load(tiny_passed, "confirmation").attrs["evidence"] == "confirmatory"
