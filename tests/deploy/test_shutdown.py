"""Shutdown of a service on a signal."""

import subprocess
import sys

import pytest

# The signal's handler runs inside a weakref callback, where Python discards any exception.
SERVICE_SCRIPT = """
import signal, sys, weakref
from fedasd.deploy.shutdown import install_shutdown_handlers, register_cleanup

def raise_cleanup_error():
    raise OSError

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
install_shutdown_handlers()
with register_cleanup(lambda: print("cleaned", flush=True)), register_cleanup(raise_cleanup_error):
    referent = set()
    reference = weakref.ref(referent, lambda _: signal.raise_signal(signal.Signals[sys.argv[1]]))
    del referent
    print("still running", flush=True)
"""


@pytest.mark.parametrize(("signal_name", "expected_status"), [("SIGTERM", 0), ("SIGINT", 130)])
def test_signal_inside_a_weakref_callback_cleans_up_and_exits(signal_name, expected_status):
    command = [sys.executable, "-c", SERVICE_SCRIPT, signal_name]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stdout) == (expected_status, "cleaned\n")
