"""A `fedasd` command as a real process that is forked from a server with the modules preloaded.

Starting the interpreter and importing them would take more CPU time than most commands do.
"""

import multiprocessing
import os
import signal
import subprocess
from importlib import import_module

SERVER_MODULE = "tests.fork_server"
CONTEXT = multiprocessing.get_context("forkserver")


class ForkedProcess:
    """The part of the interface of `subprocess.Popen` that the tests use."""

    def __init__(self, arguments, environment, output_path):
        CONTEXT.set_forkserver_preload([SERVER_MODULE])
        self.args = list(map(str, arguments))
        self._process = CONTEXT.Process(
            target=_run_command, args=(self.args, environment, output_path)
        )
        self._process.start()
        self.pid, self._output_path = self._process.pid, output_path

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def communicate(self, timeout=None):
        """Wait for the exit, and return (the combined output, None)."""
        self.wait(timeout)
        return self._output_path.read_text(), None

    def send_signal(self, signal_number):
        if self.returncode is None:
            os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run_command(*arguments):
    import_module(SERVER_MODULE).run_command(*arguments)
