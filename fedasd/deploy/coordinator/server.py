"""The coordinator directory, and the SuperLink and nginx gateway processes that serve it."""

import ctypes
import logging
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from string import Template
from typing import Annotated

import httpx
import tomlkit
from flwr.proto.control_pb2 import ListNodesRequest, RegisterNodeRequest
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.interceptors import RuntimeVersionHttpInterceptor
from pydantic import Field

from fedasd import __version__
from fedasd.deploy import keys
from fedasd.deploy.coordinator import certificates
from fedasd.deploy.coordinator.migrations import migrate_authority
from fedasd.deploy.shutdown import register_cleanup
from fedasd.deploy.transport.http_clients import create_flower_client
from fedasd.errors import FedasdError, ResumableError
from fedasd.study import Settings

SETTINGS_FILE = "coordinator.toml"
CARDS_DIRECTORY = "centres"
SUPERLINK_PORT_FILE = "link-port"
GATEWAY_CONFIG_FILE = "nginx.conf"
SERVER_LOG_FILE = "server.log"
STARTUP_TIMEOUT_SECONDS = 60
STARTUP_POLL_SECONDS = 0.02
RELOAD_POLL_SECONDS = 0.5
SHUTDOWN_TIMEOUT_SECONDS = 5
PR_SET_PDEATHSIG = 1
SUPERLINK_MODULE = "fedasd.deploy.coordinator.superlink"
SUPERLINK_OPTIONS = (
    *("--ssl-certfile", certificates.CERTIFICATE_FILE),
    *("--ssl-keyfile", certificates.CERTIFICATE_KEY_FILE),
    *("--ssl-ca-certfile", keys.CA_CERTIFICATE_FILE),
    "--enable-supernode-auth",
    # No executor process is started, so the SuperLink never runs submitted code.
    *("--isolation", "process"),
    "--disable-runtime-dependency-installation",
)
logger = logging.getLogger("fedasd.coordinator")


class CoordinatorSettings(Settings):
    """The content of coordinator.toml."""

    port: Annotated[int, Field(ge=1, le=65535)] = 8443
    listen: Annotated[str, Field(pattern=r"^[\d.]+$|^\[[\da-fA-F:]+\]$")] = "0.0.0.0"


class CoordinatorServer:
    """A coordinator directory and its server.

    The card files are the persistent registry. The SuperLink is populated from them at each start.
    """

    def __init__(self, directory: Path) -> None:
        if not (directory / SETTINGS_FILE).exists():
            raise FedasdError(
                f"{directory}: not a coordinator directory. Create one with "
                "`fedasd coordinator init`."
            )
        self.directory = directory.resolve()
        self.settings = keys.read_settings(CoordinatorSettings, directory / SETTINGS_FILE)

    @classmethod
    def create_directory(
        cls, directory: Path, hosts: list[str], port: int, listen_address: str
    ) -> "CoordinatorServer":
        """Create a coordinator directory with a new authority and a certificate for `hosts`."""
        if (directory / SETTINGS_FILE).exists():
            raise FedasdError(
                f"{directory}: already contains a coordinator's keys, which are never "
                "overwritten. Specify another directory."
            )
        host_names = certificates.parse_hosts(hosts)
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        (directory / CARDS_DIRECTORY).mkdir(exist_ok=True)
        if not (directory / certificates.CA_KEY_FILE).exists():
            certificates.create_authority(directory)
        certificates.issue_certificate(directory, host_names)
        settings = {"port": port, "listen": listen_address}
        (directory / SETTINGS_FILE).write_text(tomlkit.dumps(settings))
        return cls(directory)

    def renew_certificate(self, extra_hosts: list[str]) -> bool:
        """Reissue the certificate with `extra_hosts` added. Return whether ca.pem changed."""
        host_names = certificates.parse_hosts(extra_hosts)
        has_new_authority = migrate_authority(self.directory)
        certificates.issue_certificate(self.directory, host_names)
        return has_new_authority

    def load_cards(self, *extra_paths: Path) -> dict[str, keys.Card]:
        """Load the cards of the admitted centres, and those at `extra_paths`, by name."""
        admitted_paths = sorted((self.directory / CARDS_DIRECTORY).glob("*.card"))
        return keys.read_cards(*admitted_paths, *extra_paths)

    def select_cards(self, names: Sequence[str]) -> dict[str, keys.Card]:
        """Return the cards for a study: those of `names`, or all cards if `names` is empty."""
        self._require_admitted(names)
        cards = self.load_cards()
        selected_cards = {name: cards[name] for name in sorted(names or cards)}
        if len(selected_cards) < keys.MIN_CENTRE_COUNT:
            remedy = "List more in --centres." if names else "Run `fedasd coordinator admit`."
            raise FedasdError(
                f"{self.directory}: a study requires at least {keys.MIN_CENTRE_COUNT} centres; "
                f"got {len(selected_cards)}. {remedy}"
            )
        return selected_cards

    def admit_centres(self, card_paths: list[Path], replace: bool = False) -> None:
        """Add cards to the registry. With `replace`, overwrite any card of the same name."""
        if replace:
            for card in keys.read_cards(*card_paths).values():
                card.write_file(self.directory / CARDS_DIRECTORY)
        for card in self.load_cards(*card_paths).values():
            card.write_file(self.directory / CARDS_DIRECTORY)

    def remove_centre(self, name: str) -> None:
        """Delete the card of `name` from the registry."""
        self._require_admitted([name])
        (self.directory / CARDS_DIRECTORY / f"{name}.card").unlink()

    def get_superlink_endpoint(self) -> tuple[str, ssl.SSLContext]:
        """Return the loopback URL of the running SuperLink, and a TLS context that trusts it."""
        port_path = self.directory / SUPERLINK_PORT_FILE
        if not port_path.exists():
            raise self.make_unreachable_error()
        url = f"https://127.0.0.1:{int(port_path.read_text())}"
        return url, ssl.create_default_context(cafile=self.directory / keys.CA_CERTIFICATE_FILE)

    def create_control_client(self) -> ControlHttpClient:
        """Create a client for the SuperLink's Control API."""
        url, ssl_context = self.get_superlink_endpoint()
        interceptors = [RuntimeVersionHttpInterceptor(component_name="flwr CLI")]
        return create_flower_client(ControlHttpClient, url, ssl_context, interceptors)

    def get_connection_status(self) -> dict[str, bool]:
        """Return whether each admitted centre is online. Raise if the server is not running."""
        try:
            with self.create_control_client() as client:
                nodes = client.ListNodes(ListNodesRequest()).nodes_info
        except httpx.HTTPError:
            raise self.make_unreachable_error() from None
        online_keys = {node.public_key for node in nodes if node.status == "online"}
        return {name: card.flower_key in online_keys for name, card in self.load_cards().items()}

    def make_unreachable_error(self) -> ResumableError:
        """Create the error for a SuperLink that does not respond."""
        return ResumableError(
            f"{self.directory}: the server is unreachable. Start `fedasd coordinator serve`, then "
            "repeat the command."
        )

    def serve_forever(self) -> None:
        """Serve until interrupted, registering each newly admitted card immediately.

        A removed or replaced card, a new certificate, or the SuperLink's exit restarts both
        processes. A run that is in progress must then be resumed.
        """
        while True:
            cards, certificate_contents = self.load_cards(), self._read_certificates()
            with self._start_processes(cards) as processes:
                self._serve_until_restart(processes, cards, certificate_contents)

    def _serve_until_restart(
        self,
        processes: list[subprocess.Popen],
        registered_cards: dict[str, keys.Card],
        certificate_contents: list[bytes],
    ) -> None:
        self._log_centres(registered_cards)
        superlink, gateway = processes
        while certificate_contents == self._read_certificates():
            self._require_running(gateway)
            if superlink.poll() is not None:
                logger.warning("The SuperLink exited with status %d", superlink.returncode)
                return
            cards = self.load_cards()
            if not registered_cards.items() <= cards.items():
                return
            if new_cards := [card for name, card in cards.items() if name not in registered_cards]:
                self._register_nodes(new_cards)
                self._log_centres(cards)
                registered_cards = cards
            time.sleep(RELOAD_POLL_SECONDS)

    def _require_admitted(self, names: Sequence[str]) -> None:
        cards = self.load_cards()
        if unknown_names := sorted(set(names) - set(cards)):
            raise FedasdError(
                f"Unknown centre {unknown_names[0]!r}. Admitted: {', '.join(cards) or 'none'}."
            )

    def _read_certificates(self) -> list[bytes]:
        gateway_file, _ = certificates.get_gateway_files(self.directory)
        file_names = certificates.CERTIFICATE_FILE, gateway_file
        return [(self.directory / name).read_bytes() for name in file_names]

    def _log_centres(self, cards: dict[str, keys.Card]) -> None:
        logger.info("Serving %s on port %d", ", ".join(cards) or "no centres", self.settings.port)

    @contextmanager
    def _start_processes(self, cards: dict[str, keys.Card]) -> Iterator[list[subprocess.Popen]]:
        """Start the SuperLink, register `cards`, and only then start the gateway."""
        nginx_path = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
        if not nginx_path:
            raise FedasdError("nginx is not installed. On Debian: apt-get install nginx-light.")
        self._require_free_port()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            superlink_port = probe.getsockname()[1]
        self._write_gateway_config(superlink_port)
        port_path = self.directory / SUPERLINK_PORT_FILE
        port_path.write_text(str(superlink_port))
        superlink_command = [
            *(sys.executable, "-P", "-m", SUPERLINK_MODULE),
            *("--host", "127.0.0.1", "--port", str(superlink_port)),
            *SUPERLINK_OPTIONS,
        ]
        gateway_command = [nginx_path, "-p", f"{self.directory}/", "-c", GATEWAY_CONFIG_FILE]
        with ExitStack() as stack:
            stack.enter_context(register_cleanup(partial(port_path.unlink, missing_ok=True)))
            superlink = stack.enter_context(self._run_process(superlink_command))
            self._wait_for_superlink(superlink, superlink_port)
            self._register_nodes(cards.values())
            yield [superlink, stack.enter_context(self._run_process(gateway_command))]

    def _require_free_port(self) -> None:
        try:
            socket.create_server(("", self.settings.port)).close()
        except OSError:
            raise FedasdError(
                f"Port {self.settings.port} is in use or reserved. Change `port` in "
                f"{self.directory / SETTINGS_FILE}."
            ) from None

    def _write_gateway_config(self, superlink_port: int) -> None:
        certificate_file, key_file = certificates.get_gateway_files(self.directory)
        template = Template(Path(__file__).with_name(GATEWAY_CONFIG_FILE).read_text())
        config = template.substitute(
            self.settings.model_dump(),
            superlink_port=superlink_port,
            certificate=certificate_file,
            key=key_file,
            version=__version__,
        )
        (self.directory / GATEWAY_CONFIG_FILE).write_text(config)

    def _wait_for_superlink(self, superlink: subprocess.Popen, port: int) -> None:
        for _ in range(round(STARTUP_TIMEOUT_SECONDS / STARTUP_POLL_SECONDS)):
            self._require_running(superlink)
            with suppress(OSError):
                socket.create_connection(("127.0.0.1", port)).close()
                return
            time.sleep(STARTUP_POLL_SECONDS)
        raise self.make_unreachable_error()

    def _register_nodes(self, cards: Iterable[keys.Card]) -> None:
        with self.create_control_client() as client:
            for card in cards:
                client.RegisterNode(RegisterNodeRequest(public_key=card.flower_key))

    @contextmanager
    def _run_process(self, command: list[str]) -> Iterator[subprocess.Popen]:
        """Run `command` for the duration of the context, with its output in the server log."""
        environment = os.environ | {
            "FLWR_HOME": str(self.directory / "flower"),
            "FLWR_LOG_LEVEL": "ERROR",
            "no_proxy": "*",
            # The child runs in another directory, and must import this copy of fedasd.
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        with (self.directory / SERVER_LOG_FILE).open("ab") as log_file:
            process = subprocess.Popen(
                command,
                cwd=self.directory,
                env=environment,
                stdout=log_file,
                stderr=log_file,
                preexec_fn=_set_parent_death_signal,
            )
        with register_cleanup(partial(_stop_process, process)):
            yield process

    def _require_running(self, process: subprocess.Popen) -> None:
        if process.poll() is not None:
            raise FedasdError(
                f"The SuperLink or the gateway exited. See {self.directory / SERVER_LOG_FILE}."
            )


def _stop_process(process: subprocess.Popen) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(SHUTDOWN_TIMEOUT_SECONDS)
    process.kill()
    process.wait()


def _set_parent_death_signal() -> None:
    """Request SIGTERM when the parent dies, so that a killed coordinator releases its port."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
