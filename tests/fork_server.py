"""The modules that the fork server imports once, and the entry point of each forked command."""

import gc
import os
import sys

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as `fedasd.cli.main` does, before numpy loads

from importlib import import_module

from fedasd.cli import main
from fedasd.deploy.centre.node import PRELOADED_MODULES

for module_name in (
    *PRELOADED_MODULES,
    *("fedasd.cli.summaries", "fedasd.deploy.coordinator.proposals"),
    *("fedasd.deploy.centre.local_report", "matplotlib.figure"),
    "pytest",  # multiprocessing imports the parent's main script in each child
):
    import_module(module_name)
gc.freeze()


def run_command(arguments, environment, output_path):
    """Run `fedasd ARGUMENTS` with `environment`, appending all its output to `output_path`."""
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(output_path, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    sys.argv = ["fedasd", *arguments]
    main()
