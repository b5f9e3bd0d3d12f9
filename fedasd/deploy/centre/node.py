"""The centre's service process, which polls the gateway and calls the installed ClientApp.

It replaces Flower's SuperNode, which would download and execute any app bundle that it is sent.
"""

import logging
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import httpx
from filelock import AcquireReturnProxy, FileLock, Timeout
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.serde import message_from_proto
from flwr.proto import fleet_pb2
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.interceptors import RuntimeVersionHttpInterceptor
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from threadpoolctl import threadpool_limits

from fedasd import __version__
from fedasd.deploy import keys
from fedasd.deploy.centre.message_handler import CentreMessageHandler
from fedasd.deploy.centre.store import CentreStore
from fedasd.deploy.shutdown import register_cleanup
from fedasd.deploy.transport.http_clients import create_flower_client, get_proxy_url
from fedasd.deploy.transport.long_polling import CentreClient
from fedasd.deploy.transport.object_transfer import (
    TRANSFER_ERRORS,
    MessageDownload,
    is_small_message,
    pack_inline_messages,
    upload_messages,
)
from fedasd.deploy.transport.versions import format_version_mismatch
from fedasd.engines.base import set_task_identity
from fedasd.errors import FedasdError, escape_control_characters
from fedasd.federation.client import build_client_app, build_error_reply

# Flower's minimum. The SuperLink marks a node offline after two intervals without a heartbeat.
HEARTBEAT_INTERVAL_SECONDS = 10.0
RECONNECT_INTERVAL_SECONDS = 1.0
MAINTENANCE_DELAY_SECONDS = 5.0
MAINTENANCE_INTERVAL_SECONDS = 3600.0
GATEWAY_ERROR_STATUSES = (502, 503, 504)
HEARTBEAT_FILE, NODE_ID_FILE, LOCK_FILE = "connected", "node-id", "lock"
# Most studies import these on first use, which would keep all the other parties waiting.
PRELOADED_MODULES = ("pandas", "scipy.special", "fedasd.analyses.prediction")
logger = logging.getLogger("fedasd.centre")


@dataclass
class MaintenanceScheduler:
    """Run the handler's maintenance shortly after the latest message, and hourly while idle."""

    handler: CentreMessageHandler
    due_time: float = 0.0

    @property
    def remaining_seconds(self) -> float:
        """The time until the next maintenance."""
        return max(0.0, self.due_time - time.monotonic())

    def schedule_after_message(self) -> None:
        """Set the next maintenance to `MAINTENANCE_DELAY_SECONDS` from now."""
        self.due_time = time.monotonic() + MAINTENANCE_DELAY_SECONDS

    def run_if_due(self) -> None:
        """Run the maintenance if `due_time` has passed, and log any failure."""
        if time.monotonic() <= self.due_time:
            return
        self.due_time = time.monotonic() + MAINTENANCE_INTERVAL_SECONDS
        try:
            self.handler.run_maintenance()
        except (FedasdError, OSError) as error:
            logger.error("%s", error)


def run_node(centre_directory: Path) -> None:
    """Serve until interrupted. Reconnect after any network error except a certificate failure."""
    address = CentreStore(centre_directory).settings.coordinator
    client = create_fleet_client(centre_directory)
    try:
        lock = acquire_centre_lock(centre_directory)
    except Timeout:
        raise FedasdError(f"{centre_directory}: this centre is already running.") from None
    handler = CentreMessageHandler(centre_directory)
    app = build_client_app(lambda content, context: handler.handle_message(content))
    maintenance = MaintenanceScheduler(handler)
    last_warning = ""
    for module_name in PRELOADED_MODULES:
        import_module(module_name)
    set_task_identity()
    with lock, threadpool_limits(1), client:
        while True:
            try:
                with _open_connection(client, centre_directory) as node_id:
                    logger.info("Connected to %s", address)
                    last_warning = ""
                    if (version := client.fetch_coordinator_version()) != __version__:
                        reason = format_version_mismatch(__version__, version)
                        _reject_messages(client, node_id, reason, maintenance)
                    _serve_messages(client, node_id, app, maintenance)
            except httpx.HTTPError as error:
                _raise_if_certificate_failed(error, address)
                warning = _format_connection_error(error, address)
                if warning != last_warning:
                    logger.warning("%s Retrying; run `fedasd centre check` for details.", warning)
                    last_warning = warning
                maintenance.run_if_due()
                time.sleep(RECONNECT_INTERVAL_SECONDS)


def acquire_centre_lock(centre_directory: Path) -> AcquireReturnProxy:
    """Acquire the lock that a running centre holds, or raise `filelock.Timeout` immediately."""
    return FileLock(centre_directory / LOCK_FILE).acquire(timeout=0)


def create_ssl_context(centre_directory: Path) -> ssl.SSLContext:
    """Create a TLS context that trusts only the certificate authority in ca.pem."""
    ca_path = centre_directory / keys.CA_CERTIFICATE_FILE
    try:
        return ssl.create_default_context(cafile=ca_path)
    except OSError:
        raise FedasdError(f"{ca_path}: missing or invalid. Copy it from the coordinator.") from None


def create_fleet_client(centre_directory: Path) -> CentreClient:
    """Create a Fleet API client that signs its requests with the centre's node key."""
    address = CentreStore(centre_directory).settings.coordinator
    node_key = keys.load_node_key(centre_directory)
    interceptors = [
        RuntimeVersionHttpInterceptor(component_name="SuperNode"),
        NodeAuthHttpInterceptor(node_key, node_key.public_key()),
    ]
    return create_flower_client(
        CentreClient,
        f"https://{address}",
        create_ssl_context(centre_directory),
        interceptors,
        get_proxy_url(address),
    )


def is_connected(centre_directory: Path) -> bool:
    """Return whether a heartbeat of the centre succeeded within the last two intervals."""
    path = centre_directory / HEARTBEAT_FILE
    return path.exists() and time.time() - path.stat().st_mtime < 2 * HEARTBEAT_INTERVAL_SECONDS


def activate_node(client: CentreClient, centre_directory: Path) -> int:
    """Mark the centre as online at the SuperLink, and return its node id."""
    public_key = public_key_to_bytes(keys.load_node_key(centre_directory).public_key())
    node_id_path = centre_directory / NODE_ID_FILE
    # A killed process stays online until its heartbeat times out, which would block activation.
    with suppress(FileNotFoundError, ValueError):
        deactivate_node(client, int(node_id_path.read_text()))
    request = fleet_pb2.ActivateNodeRequest(
        public_key=public_key, heartbeat_interval=HEARTBEAT_INTERVAL_SECONDS
    )
    node_id = client.open_connection(request)
    node_id_path.write_text(str(node_id))
    return node_id


def deactivate_node(client: CentreClient, node_id: int) -> None:
    """Mark the node as offline, ignoring network errors."""
    with suppress(httpx.HTTPError):
        client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=node_id))


def format_proxy_error(address: str, error: httpx.ProxyError) -> str:
    """Describe a proxy's refusal to connect to `address`, with the likely remedy."""
    message = f"The proxy rejected {address} ({escape_control_characters(str(error))})."
    if address.endswith(":443"):
        return message
    return f"{message} Many proxies allow only port 443, on which the coordinator can listen."


@contextmanager
def _open_connection(client: CentreClient, centre_directory: Path) -> Iterator[int]:
    """Keep the node online for the duration of the context, and yield its id."""
    node_id = activate_node(client, centre_directory)
    heartbeat_path, stop_event = centre_directory / HEARTBEAT_FILE, threading.Event()
    heartbeat_thread = threading.Thread(
        target=_send_heartbeats, args=(client, node_id, heartbeat_path, stop_event), daemon=True
    )

    def close_connection() -> None:
        stop_event.set()
        heartbeat_thread.join()
        heartbeat_path.unlink(missing_ok=True)
        deactivate_node(client, node_id)

    heartbeat_thread.start()
    with register_cleanup(close_connection):
        yield node_id


def _serve_messages(
    client: CentreClient, node_id: int, app: ClientApp, maintenance: MaintenanceScheduler
) -> NoReturn:
    """Reply to each message. A small reply travels in the request for the next message."""
    inline_replies: list[Message] = []
    while True:
        request = _build_push_request(node_id, *pack_inline_messages(inline_replies))
        response = client.exchange_messages(request, maintenance.remaining_seconds)
        inline_replies = []
        if not response.messages_list:
            maintenance.run_if_due()
            continue
        header, tree = response.messages_list[0], response.message_object_trees[0]
        with suppress(*TRANSFER_ERRORS):
            message = MessageDownload(client, node_id, header, tree).wait_for_message()
            reply = app(message, Context(header.metadata.run_id, node_id, {}, RecordDict(), {}))
            if is_small_message(reply):
                inline_replies = [reply]
            else:
                _upload_reply(client, node_id, reply)
        maintenance.schedule_after_message()


def _reject_messages(
    client: CentreClient, node_id: int, reason: str, maintenance: MaintenanceScheduler
) -> NoReturn:
    """Reply to each message with the error `reason`, in a form that every version can read."""
    logger.error("Rejecting all messages: %s", reason)
    request = fleet_pb2.PullMessagesRequest(node=Node(node_id=node_id))
    while True:
        for header in client.PullMessages(request).messages_list:
            # Not a `ResumableError`, whose code an earlier coordinator reads as a lost message.
            reply = build_error_reply(message_from_proto(header), FedasdError(reason))
            with suppress(*TRANSFER_ERRORS):
                _upload_reply(client, node_id, reply)
        maintenance.run_if_due()
        time.sleep(RECONNECT_INTERVAL_SECONDS)


def _upload_reply(client: CentreClient, node_id: int, reply: Message) -> None:
    def push_headers(headers: list, trees: list) -> fleet_pb2.PushMessagesResponse:
        return client.PushMessages(_build_push_request(node_id, headers, trees))

    upload_messages(client, node_id, [reply], push_headers)


def _build_push_request(node_id: int, headers: list, trees: list) -> fleet_pb2.PushMessagesRequest:
    return fleet_pb2.PushMessagesRequest(
        node=Node(node_id=node_id), messages_list=headers, message_object_trees=trees
    )


def _send_heartbeats(
    client: CentreClient, node_id: int, heartbeat_path: Path, stop_event: threading.Event
) -> None:
    request = SendNodeHeartbeatRequest(
        node=Node(node_id=node_id), heartbeat_interval=HEARTBEAT_INTERVAL_SECONDS
    )
    while not stop_event.is_set():
        with suppress(httpx.HTTPError):
            if client.SendNodeHeartbeat(request).success:
                heartbeat_path.touch()
        stop_event.wait(HEARTBEAT_INTERVAL_SECONDS / 2)


def _raise_if_certificate_failed(error: httpx.HTTPError, address: str) -> None:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        raise FedasdError(
            f"{address}: certificate verification failed. The certificate is not signed by "
            f"{keys.CA_CERTIFICATE_FILE}, does not match the host name, or has expired. Run "
            "`fedasd centre check` for details."
        )


def _format_connection_error(error: httpx.HTTPError, address: str) -> str:
    if isinstance(error, httpx.ProxyError):
        return format_proxy_error(address, error)
    if (
        not isinstance(error, httpx.HTTPStatusError)
        or error.response.status_code in GATEWAY_ERROR_STATUSES
    ):
        return f"{address} is unreachable."
    if error.request.url.path.endswith("activate-node"):
        return f"{address} rejected this centre: its card is not admitted, or its clock is wrong."
    return f"{address} closed the connection."
