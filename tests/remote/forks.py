"""Start a Python program as a fork of a process that has already imported the slow libraries.

Importing torch and transformers takes seconds, and would be paid by every command and by every job's sandbox.
Run `python forks.py SOCKET MODULE...` once, and then use `Fork` in place of `subprocess.Popen`.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import time


class Fork:
    """`python -m MODULE ARGUMENT...`, in a new process, with the part of `Popen`'s interface that is needed here."""

    def __init__(self, address, arguments, env, stderr=2):
        self.connection, self.returncode = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), None
        deadline = time.monotonic() + 240
        while self.connection.connect_ex(str(address)):  # it may still be importing
            assert time.monotonic() < deadline, f"nothing listens at {address}"
            time.sleep(0.1)
        request = json.dumps([arguments, env, os.getcwd()], default=str)  # noqa: PTH109
        socket.send_fds(self.connection, [request.encode()], [stderr])
        self.pid = int(self.connection.recv(32))

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self.connection], [], [], timeout)[0]:
            self.returncode = int(self.connection.recv(32))
            self.connection.close()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.returncode

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)

    terminate = kill


def serve(address):
    """Fork for each request. Returns only in a new process, with the request and the file for its errors."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        while True:
            connection, _ = listener.accept()
            if not os.fork():
                break
            connection.close()
    # This process only waits for the program, to report its exit status.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request, [stderr], *_ = socket.recv_fds(connection, 2**16, 1)
    if pid := os.fork():
        connection.send(b"%d" % pid)
        connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    connection.close()
    return *json.loads(request), stderr


if __name__ == "__main__":
    for name in sys.argv[2:]:
        importlib.import_module(name)
    gc.freeze()  # or each fork would copy every page, at its first collection
    sys.argv, environment, folder, stderr = serve(sys.argv[1])
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    os.dup2(stderr, 2)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
