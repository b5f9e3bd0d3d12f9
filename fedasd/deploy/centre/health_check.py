"""`fedasd centre check`: test the network path to the coordinator, the peers and the data."""

import socket
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path

import httpx
from filelock import Timeout
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE

from fedasd import __version__
from fedasd.data.source import Source, create_sources, list_files_recursively
from fedasd.deploy import keys
from fedasd.deploy.centre import node
from fedasd.deploy.centre.settings import PEERS_DIRECTORY, SETTINGS_FILE
from fedasd.deploy.centre.store import CentreStore
from fedasd.deploy.transport.http_clients import create_http_client, get_proxy_url
from fedasd.errors import FedasdError
from fedasd.study import CentreMapping

TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check. The message of a failure includes the remedy."""

    name: str
    passed: bool
    message: str


def run_health_checks(centre_directory: Path) -> Iterator[CheckResult]:
    """Yield the network checks up to the first failure, and then all local checks."""
    store = CentreStore(centre_directory)
    for result in _check_network(store):
        yield result
        if not result.passed:
            break
    yield _check_peers(store)
    yield from _check_datasets(store)


def _check_network(store: CentreStore) -> Iterator[CheckResult]:
    address = store.settings.coordinator
    proxy_url = get_proxy_url(address)
    if proxy_url:
        yield _check_proxy(proxy_url)
    else:
        yield CheckResult("proxy", True, "not configured")
        yield from _check_reachability(address)
    try:
        with create_http_client(node.create_ssl_context(store.directory), proxy_url) as client:
            response = client.get(f"https://{address}/", timeout=TIMEOUT_SECONDS)
    except (httpx.HTTPError, FedasdError) as error:
        yield _classify_request_error(address, error, is_proxied=bool(proxy_url))
        return
    yield CheckResult("certificate", True, f"signed by {keys.CA_CERTIFICATE_FILE}")
    yield _check_version(response)
    yield _check_clock(response)
    yield _check_admission(store.directory)


def _check_proxy(proxy_url: str) -> CheckResult:
    url = httpx.URL(proxy_url)
    address = f"{url.host}:{url.port or 80}"  # omits any credentials in the URL
    *_, result = _check_reachability(address)
    message = f"through {address}" if result.passed else result.message
    return CheckResult("proxy", result.passed, message)


def _check_reachability(address: str) -> Iterator[CheckResult]:
    """Resolve the host of `address` (HOST:PORT), and open a TCP connection to it."""
    host, _, port = address.rpartition(":")
    try:
        ip_address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0][4][0]
    except OSError:
        message = f"cannot resolve {host}. Check the host name, or set https_proxy"
        yield CheckResult("DNS", False, message)
        return
    yield CheckResult("DNS", True, f"{host} resolves to {ip_address}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), TIMEOUT_SECONDS).close()
    except OSError as error:
        reason = error.strerror or error
        message = f"{address}: {reason}. The server is down, or a firewall blocks the port"
        yield CheckResult("port", False, message)
        return
    yield CheckResult("port", True, f"{port} is open")


def _classify_request_error(address: str, error: Exception, is_proxied: bool) -> CheckResult:
    """Attribute a failed HTTPS request to the proxy, the certificate or the port."""
    if isinstance(error, httpx.ProxyError):
        return CheckResult("proxy", False, node.format_proxy_error(address, error).rstrip("."))
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        message = (
            f"{cause.verify_message.rstrip('.')}. Check the local clock and the host name, and "
            f"copy {keys.CA_CERTIFICATE_FILE} from the coordinator"
        )
        if is_proxied:
            message += ". If the proxy intercepts TLS, exempt this address"
        return CheckResult("certificate", False, message)
    if isinstance(error, FedasdError):
        return CheckResult("certificate", False, str(error).rstrip("."))
    return CheckResult("port", False, f"{address} does not respond as a coordinator ({error})")


def _check_version(response: httpx.Response) -> CheckResult:
    remote_version = response.headers.get("fedasd-version", "an unknown version")
    message = f"the coordinator runs {remote_version}"
    if remote_version == __version__:
        return CheckResult("version", True, message)
    message += f", and this centre runs {__version__}. Install the same version"
    return CheckResult("version", False, message)


def _check_clock(response: httpx.Response) -> CheckResult:
    remote_time = parsedate_to_datetime(response.headers["date"])
    # The Date header is truncated to whole seconds, which biases the offset by 0.5 s.
    offset_seconds = (datetime.now(UTC) - remote_time).total_seconds() - 0.5
    direction = "fast" if offset_seconds > 0 else "slow"
    message = f"{abs(offset_seconds):.0f} s {direction} relative to the coordinator"
    if -TIMESTAMP_TOLERANCE < offset_seconds < SYSTEM_TIME_TOLERANCE:
        return CheckResult("clock", True, message)
    message += (
        f". The limit is {SYSTEM_TIME_TOLERANCE} s fast or {TIMESTAMP_TOLERANCE} s slow: "
        "synchronise the clock with NTP"
    )
    return CheckResult("clock", False, message)


def _check_admission(centre_directory: Path) -> CheckResult:
    """Activate and deactivate the node, unless that would disconnect a running centre."""
    failure = CheckResult(
        "admission", False, "the coordinator has not admitted this card. Send the card again"
    )
    try:
        with (
            node.acquire_centre_lock(centre_directory),
            node.create_fleet_client(centre_directory) as client,
        ):
            node.deactivate_node(client, node.activate_node(client, centre_directory))
    except Timeout:
        is_connected = node.is_connected(centre_directory)
        return CheckResult("admission", True, "connected") if is_connected else failure
    except httpx.HTTPError:
        return failure
    return CheckResult("admission", True, "admitted")


def _check_peers(store: CentreStore) -> CheckResult:
    """Check that the cards suffice for a study and match those in the waiting proposals."""
    expected_digests = {
        name: digest
        for proposal in store.list_waiting_proposals()
        for name, digest in proposal.centres.items()
    }
    local_digests = {name: card.digest for name, card in store.cards.items()}
    mismatches = [
        name for name, digest in expected_digests.items() if local_digests.get(name) != digest
    ]
    if mismatches:
        problem = f"a proposal's cards for {', '.join(mismatches)} are missing or differ"
    elif len(store.cards) < keys.MIN_CENTRE_COUNT:
        problem = f"a study requires {keys.MIN_CENTRE_COUNT} centres; found {len(store.cards)}"
    else:
        message = f"{', '.join(store.cards)}; fingerprint {keys.format_fingerprint(store.cards)}"
        return CheckResult("peers", True, message)
    peers_directory = store.directory / PEERS_DIRECTORY
    remedy = f"Obtain the cards directly from the centres, and copy them to {peers_directory}"
    return CheckResult("peers", False, f"{problem}. {remedy}")


def _check_datasets(store: CentreStore) -> Iterator[CheckResult]:
    settings = store.settings
    if not (settings.data or settings.accept):
        message = f"no data set is configured. Add a [data.NAME] table to {SETTINGS_FILE}"
        yield CheckResult("data", False, message)
    for name, dataset in settings.data.items():
        try:
            (source,) = create_sources({name: store.directory / dataset.path})
            yield CheckResult("data", True, f"{name} has {_format_size(source, dataset.mapping)}")
        except (FedasdError, OSError) as error:
            yield CheckResult("data", False, str(error).rstrip("."))
    for entry in settings.accept:
        try:
            store.prepare_study(store.resolve_proposal(store.build_accept_proposal(entry)))
            yield CheckResult("data", True, f"valid for {entry.study}")
        except (FedasdError, OSError) as error:
            yield CheckResult("data", False, f"for {entry.study}, {str(error).rstrip('.')}")


def _format_size(source: Source, mapping: CentreMapping) -> str:
    """Count the rows of a mapped table, or the files of a directory (reading needs a study)."""
    if Path(source.origin).is_dir():
        return f"{len(list_files_recursively(source.directory)):,} files"
    return f"{len(replace(source, mapping=mapping).table):,} rows"
