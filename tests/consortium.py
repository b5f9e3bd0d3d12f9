"""A coordinator and its centres as subprocesses on loopback, for tests and benchmarks."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import tomlkit

from fedasd.deploy.centre.message_log import MESSAGE_LOG_FILE
from fedasd.deploy.centre.node import is_connected
from fedasd.deploy.centre.settings import create_centre_directory
from fedasd.deploy.centre.store import CentreStore
from fedasd.deploy.coordinator.server import CoordinatorServer
from tests.forked_process import ForkedProcess

FEDASD_COMMAND = [sys.executable, "-m", "fedasd"]
# Keys of `Consortium.processes`. The stored consortia also name their coordinator directory "hub".
COORDINATOR, STUDY_PROCESS, COMMAND_PROCESS = "hub", "run", "command"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_port_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def wait_until(condition, timeout_seconds=240):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.02)


def format_set_options(settings):
    """Convert `settings` into `--set KEY=VALUE` command-line arguments."""
    assignments = (f"{key}={json.dumps(value)}" for key, value in settings.items())
    return [argument for assignment in assignments for argument in ("--set", assignment)]


class Consortium:
    """The directories of a coordinator and its admitted centres.

    As a context manager, it also runs their services. `data_paths` maps each centre to the file
    that it lists as the data set `answers`. Commands are forked with their modules preloaded,
    unless `includes_startup` is true, as a benchmark requires.
    """

    def __init__(self, directory: Path, centre_names, data_paths=None, includes_startup=False):
        self.directory = directory
        self.includes_startup = includes_startup
        self.centre_names = list(centre_names)
        self.data_paths = data_paths
        self.port = find_free_port()
        self.processes = {}
        self.environments = {}  # extra environment variables, by service name
        self.coordinator = CoordinatorServer.create_directory(
            directory / COORDINATOR, ["127.0.0.1"], self.port, "127.0.0.1"
        )
        card_paths = [
            self.create_centre(name, data_paths and {"answers": data_paths[name]})
            for name in self.centre_names
        ]
        self.coordinator.admit_centres(card_paths)
        for name in self.centre_names:
            for card_path in card_paths:
                shutil.copy(card_path, directory / name / "peers")

    def __enter__(self):
        try:
            self.start_service(COORDINATOR)
            wait_until(lambda: "Serving" in self.read_service_log(COORDINATOR))
            for name in self.centre_names:
                self.start_service(name)
            self.wait_for_centres(*self.centre_names)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in self.processes.values():
            process.terminate()
        for process in self.processes.values():
            process.wait()

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def create_centre(self, name, dataset_paths=None):
        """Create a centre that is not yet admitted, and return the path of its card."""
        centre_directory = self.directory / name
        card_path = create_centre_directory(centre_directory, name, self.address, dataset_paths)
        shutil.copy(self.coordinator.directory / "ca.pem", centre_directory)
        return card_path

    def accept_study(self, study, data_paths, settings=None, approve=True, **centre_settings):
        """Rewrite centre.toml with one [[accept]] entry at each centre in `data_paths`."""
        settings = settings or {}
        for name, path in data_paths.items():
            document = {
                "name": name,
                "coordinator": self.address,
                "allow_exact_sums": "privacy.epsilon" not in settings,
                **centre_settings,
                "accept": [{"study": str(study), "data": str(path), "set": settings}],
            }
            (self.directory / name / "centre.toml").write_text(tomlkit.dumps(document))
            if approve:
                self.approve_study(name)

    def approve_study(self, name):
        """Approve one run of the first [[accept]] entry of the centre `name`."""
        store = CentreStore(self.directory / name)
        proposal = store.build_accept_proposal(store.settings.accept[0])
        store.approve_study(store.prepare_study(store.resolve_proposal(proposal)), "steward")

    def start_command(self, name, *arguments):
        """Start `fedasd ARGUMENTS` as `processes[name]`, with a new log file, and return it."""
        environment = os.environ | self.environments.get(name, {})
        log_path = self.directory / f"{name}.log"
        log_path.unlink(missing_ok=True)
        with log_path.open("w") as log_file:
            if self.includes_startup:
                command = [*FEDASD_COMMAND, *map(str, arguments)]
                process = subprocess.Popen(
                    command, stdout=log_file, stderr=log_file, env=environment
                )
            else:
                process = ForkedProcess(arguments, environment, log_path)
        self.processes[name] = process
        return process

    def run_command(self, *arguments):
        """Run `fedasd ARGUMENTS`, and return its exit status and its combined output."""
        self.start_command(COMMAND_PROCESS, *arguments)
        return self.wait_for_exit(COMMAND_PROCESS)

    def wait_for_exit(self, name):
        """Return the exit status and the combined output of `processes[name]`."""
        return self.processes[name].wait(900), self.read_service_log(name)

    def start_service(self, name):
        role = "coordinator" if name == COORDINATOR else "centre"
        self.start_command(name, role, "serve", self.directory / name)

    def kill_process(self, name):
        self.processes[name].kill()
        self.processes[name].wait()
        if name == COORDINATOR:  # its gateway exits a moment later
            wait_until(lambda: is_port_free(self.port))

    def wait_for_centres(self, *names):
        wait_until(lambda: all(is_connected(self.directory / name) for name in names))

    def read_service_log(self, name):
        return (self.directory / f"{name}.log").read_text()

    def read_query_log(self, name):
        """Return the entries of a centre's message log, skipping a partially written line."""
        path = self.directory / name / MESSAGE_LOG_FILE
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def start_study(self, study, output_directory, settings=None, timeout_seconds=120, plugins=()):
        """Start `fedasd coordinator run`, and return the process."""
        return self.start_command(
            STUDY_PROCESS,
            *("coordinator", "run", self.coordinator.directory, study, "--no-report"),
            *("--out", output_directory),
            *("--centres", ",".join(self.centre_names)),
            *("--deadline", str(timeout_seconds)),
            *format_set_options(settings or {}),
            *(argument for path in plugins for argument in ("--plugin", path)),
        )

    def run_study(self, *args, **kwargs):
        """Call `start_study` and wait. Return the exit status and the combined output."""
        self.start_study(*args, **kwargs)
        return self.wait_for_exit(STUDY_PROCESS)
