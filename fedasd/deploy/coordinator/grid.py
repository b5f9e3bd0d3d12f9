"""The coordinator's Flower `Grid`: a run on the SuperLink that this process drives."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256

import httpx
from filelock import FileLock
from flwr.app import Message
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import SubStatus
from flwr.proto import runtime_pb2
from flwr.proto.control_pb2 import StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.constant import TaskType
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, RuntimeVersionHttpInterceptor

from fedasd import __version__
from fedasd.deploy.coordinator.server import CoordinatorServer
from fedasd.deploy.keys import Card
from fedasd.deploy.transport.http_clients import create_flower_client
from fedasd.deploy.transport.long_polling import CoordinatorClient
from fedasd.deploy.transport.object_transfer import (
    TRANSFER_ERRORS,
    MessageDownload,
    get_poll_interval,
    is_small_message,
    pack_inline_messages,
    upload_messages,
)
from fedasd.deploy.transport.versions import complete_version_error, pack_version_request
from fedasd.engines.base import COORDINATOR_NODE_ID, StreamingGrid, set_task_identity
from fedasd.errors import ResumableError
from fedasd.federation.wire import RESUMABLE_SITE_ERROR_CODE, SITE_ERROR_CODE

SITE_ERROR_CODES = (SITE_ERROR_CODE, RESUMABLE_SITE_ERROR_CODE)
START_LOCK_FILE = "start-run.lock"
NODE_REFRESH_INTERVAL_SECONDS = 1.0
TASK_HEARTBEAT_INTERVAL_SECONDS = 5.0
# Flower requires an app bundle to start a run. This one contains no code and is never downloaded.
PLACEHOLDER_PYPROJECT = b"""
[project]
name = "fedasd"
version = "1.0.0"
[tool.flwr.app]
publisher = "fedasd"
[tool.flwr.app.components]
serverapp = "server.app:app"
clientapp = "clients.app:app"
"""


@dataclass
class PendingMessage:
    """A message that was sent to a centre and has no complete reply yet."""

    message_id: str
    connection_id: str  # the node's activation time when the message was sent
    is_version_request: bool
    download: MessageDownload | None = None  # set once the centre starts to upload its reply


class SuperLinkGrid(StreamingGrid):
    """A grid that resends a message when its centre reconnects, and downloads replies in parallel.

    It stops waiting after `timeout_seconds` without progress on any reply. A slow upload therefore
    does not time out, and does not delay the others.
    """

    def __init__(
        self, client: CoordinatorClient, timeout_seconds: float, check_cancelled: Callable[[], None]
    ) -> None:
        super().__init__(())
        self._client = client
        self.timeout_seconds = timeout_seconds
        self._check_cancelled = check_cancelled
        self._connection_ids: dict[int, str] = {}
        self._mismatched_node_ids: set[int] = set()  # those that run another version of fedasd

    def get_nodes(self) -> Iterable[NodeInfo]:
        """Fetch the online nodes, and record the current connection of each."""
        nodes = self._client.GetNodes(runtime_pb2.GetNodesRequest()).nodes
        self._connection_ids = {node.node_id: node.last_activated_at for node in nodes}
        self._mismatched_node_ids = {node.node_id for node in nodes if node.name != __version__}
        return nodes

    def get_node_ids(self) -> Iterable[int]:
        """Fetch the ids of the online nodes."""
        return [node.node_id for node in self.get_nodes()]

    def find_online_centres(self, cards: dict[str, Card]) -> dict[str, int]:
        """Return the node id, by name, of each centre in `cards` that is online."""
        node_ids = {node.public_key: node.node_id for node in self.get_nodes()}
        return {
            name: node_ids[card.flower_key]
            for name, card in cards.items()
            if card.flower_key in node_ids
        }

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        """Yield each reply when it is complete. `timeout_seconds` applies instead of `timeout`."""
        unanswered = {message.metadata.dst_node_id: message for message in messages}
        pending: dict[int, PendingMessage] = {}
        last_refresh_time = last_progress_time = time.monotonic()
        while unanswered and time.monotonic() - last_progress_time < self.timeout_seconds:
            self._check_cancelled()
            if time.monotonic() - last_refresh_time > NODE_REFRESH_INTERVAL_SECONDS:
                last_refresh_time = time.monotonic()
                self.get_nodes()
            self._send_messages(unanswered, pending)
            is_downloading = any(message.download for message in pending.values())
            if pending and not is_downloading:
                self._start_downloads(pending, NODE_REFRESH_INTERVAL_SECONDS)
            else:
                time.sleep(get_poll_interval(time.monotonic() - last_progress_time))
                self._start_downloads(pending, 0)
            for node_id in list(pending):
                if (download := pending[node_id].download) is None:
                    continue
                try:
                    reply = download.poll_message()
                except TRANSFER_ERRORS:
                    del pending[node_id]  # so that the message is resent
                    continue
                last_progress_time = max(last_progress_time, download.last_progress_time)
                if reply:
                    if pending[node_id].is_version_request:
                        reply = complete_version_error(reply)
                    del pending[node_id], unanswered[node_id]
                    yield reply

    def _send_messages(
        self, unanswered: dict[int, Message], pending: dict[int, PendingMessage]
    ) -> None:
        """Send to each online node that has not received its message on its current connection."""
        outgoing: list[Message] = []
        for node_id, message in unanswered.items():
            connection_id = self._connection_ids.get(node_id)
            if connection_id is None:
                continue
            if node_id not in pending or pending[node_id].connection_id != connection_id:
                is_mismatched = node_id in self._mismatched_node_ids
                content = pack_version_request() if is_mismatched else message.content
                outgoing.append(Message(content, node_id, message.metadata.message_type))
        if not outgoing:
            return
        node_ids = [message.metadata.dst_node_id for message in outgoing]
        if self._mismatched_node_ids.isdisjoint(node_ids) and all(map(is_small_message, outgoing)):
            self._push_headers(*pack_inline_messages(outgoing))
        else:
            upload_messages(self._client, COORDINATOR_NODE_ID, outgoing, self._push_headers)
        for node_id, message in zip(node_ids, outgoing, strict=True):
            pending[node_id] = PendingMessage(
                message.metadata.message_id,
                self._connection_ids[node_id],
                is_version_request=node_id in self._mismatched_node_ids,
            )

    def _push_headers(self, headers: list, trees: list) -> runtime_pb2.PushAppMessagesResponse:
        return self._client.PushMessages(
            runtime_pb2.PushAppMessagesRequest(messages_list=headers, message_object_trees=trees)
        )

    def _start_downloads(self, pending: dict[int, PendingMessage], wait_seconds: float) -> None:
        """Wait up to `wait_seconds` for replies, and drop undelivered messages from `pending`."""
        node_ids = {
            message.message_id: node_id
            for node_id, message in pending.items()
            if message.download is None
        }
        if not node_ids:
            return
        response = self._client.pull_replies(node_ids, wait_seconds)
        for header, tree in zip(response.messages_list, response.message_object_trees, strict=True):
            if (node_id := node_ids.pop(header.metadata.reply_to_message_id, None)) is None:
                continue
            # Any other error code comes from the SuperLink, and means that delivery failed.
            if not header.HasField("error") or header.error.code in SITE_ERROR_CODES:
                pending[node_id].download = MessageDownload(
                    self._client, COORDINATOR_NODE_ID, header, tree
                )
            else:
                del pending[node_id]
                self.get_nodes()


@contextmanager
def open_flower_run(
    server: CoordinatorServer,
    timeout_seconds: float,
    check_cancelled: Callable[[], None] = lambda: None,
) -> Iterator[SuperLinkGrid]:
    """Start a Flower run, act as the executor of its ServerApp task, and yield its grid.

    The grid calls `check_cancelled`, which may raise, at least once a second while it waits.
    """
    url, ssl_context = server.get_superlink_endpoint()
    version = RuntimeVersionHttpInterceptor(component_name="flwr-serverapp")
    stop_event = threading.Event()
    try:
        with (
            FileLock(server.directory / START_LOCK_FILE),  # `_start_run` discards other tasks
            create_flower_client(CoordinatorClient, url, ssl_context, [version]) as client,
        ):
            acquired = _start_run(server, client)
        run_id = acquired.task.run_id
        interceptors = [version, RuntimeTokenHttpInterceptor(token=acquired.token)]
        with create_flower_client(CoordinatorClient, url, ssl_context, interceptors) as client:
            client.PullTaskInput(runtime_pb2.PullTaskInputRequest())
            set_task_identity(acquired.task.task_id, run_id)
            threading.Thread(
                target=_send_heartbeats, args=(client, stop_event), daemon=True
            ).start()
            try:
                yield SuperLinkGrid(client, timeout_seconds, check_cancelled)
            finally:
                stop_event.set()
                with suppress(httpx.HTTPError):
                    client.PushTaskOutput(
                        runtime_pb2.PushTaskOutputRequest(sub_status=SubStatus.COMPLETED)
                    )
    except (httpx.HTTPError, *TRANSFER_ERRORS):
        raise ResumableError(
            f"{server.directory}: the server is unreachable or has restarted. With "
            "`fedasd coordinator serve` running, repeat the command to resume."
        ) from None


def _start_run(
    server: CoordinatorServer, client: CoordinatorClient
) -> runtime_pb2.AcquireTaskResponse:
    """Start a run and acquire its ServerApp task, skipping the tasks of killed runs."""
    bundle, _ = build_fab_from_files({"pyproject.toml": PLACEHOLDER_PYPROJECT})
    fab = Fab(hash_str=sha256(bundle).hexdigest(), content=bundle)
    with server.create_control_client() as control_client:
        run_id = control_client.StartRun(StartRunRequest(fab=fab)).run_id
    request = runtime_pb2.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
    while (response := client.AcquireTask(request)).task.run_id != run_id:
        if not response.token:
            raise server.make_unreachable_error()
    return response


def _send_heartbeats(client: CoordinatorClient, stop_event: threading.Event) -> None:
    while not stop_event.wait(TASK_HEARTBEAT_INTERVAL_SECONDS):
        with suppress(httpx.HTTPError, RuntimeError):
            client.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest())
