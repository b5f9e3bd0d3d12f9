"""The SuperLink's long-polling routes, served from a thread and called without a gateway."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, suppress
from types import SimpleNamespace

import httpx
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.proto import fleet_pb2
from flwr.proto.node_pb2 import Node

from fedasd import __version__
from fedasd.deploy.centre import node
from fedasd.deploy.coordinator import server, superlink
from fedasd.deploy.coordinator.grid import open_flower_run
from fedasd.deploy.transport import long_polling
from fedasd.deploy.transport.control_messages import unpack_control_message
from fedasd.deploy.transport.object_transfer import MessageDownload, pack_inline_messages
from fedasd.deploy.transport.versions import REMEDY
from fedasd.errors import FedasdError, ResumableError, SiteFailureError
from fedasd.federation.aggregation import Federation
from fedasd.federation.client import build_error_reply
from tests.consortium import Consortium, wait_until

CONTENT = RecordDict({"query": ConfigRecord({"values": b"123", "empty": b""})})
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pathspec")
EXPIRY_SETTING = "flwr.supercore.corestate.in_memory_corestate.OBJECT_PUSH_SESSION_TTL_SECONDS"


@pytest.fixture(scope="module")
def consortium(tmp_path_factory):
    """Return a consortium of centre a, whose address is that of a SuperLink in this process."""
    consortium = Consortium(tmp_path_factory.mktemp("transport"), ["a"])
    coordinator = consortium.coordinator
    arguments = ["--host", "127.0.0.1", "--port", str(consortium.port), *server.SUPERLINK_OPTIONS]
    with pytest.MonkeyPatch.context() as patch, chdir(coordinator.directory):
        patch.setattr(sys, "argv", ["superlink", *arguments])
        patch.setenv("FLWR_HOME", str(coordinator.directory / "flower"))
        uvicorn_server = superlink.create_server()
        thread = threading.Thread(target=uvicorn_server.run, daemon=True)
        thread.start()
        wait_until(lambda: uvicorn_server.started)
    (coordinator.directory / server.SUPERLINK_PORT_FILE).write_text(str(consortium.port))
    coordinator._register_nodes(coordinator.load_cards().values())
    yield consortium
    uvicorn_server.should_exit = uvicorn_server.force_exit = True
    thread.join()


@pytest.fixture
def executor():
    executor = ThreadPoolExecutor(8)
    yield executor
    executor.shutdown(wait=False)


class MockCentre:
    """A connection of centre a that a test drives one request at a time."""

    def __init__(self, consortium):
        self.client = node.create_fleet_client(consortium.directory / "a")
        self.node_id = node.activate_node(self.client, consortium.directory / "a")

    def exchange_messages(self, replies=(), wait_seconds=20):
        request = node._build_push_request(self.node_id, *pack_inline_messages(list(replies)))
        return self.client.exchange_messages(request, wait_seconds)

    def download_message(self, response):
        (header,), (tree,) = response.messages_list, response.message_object_trees
        return MessageDownload(self.client, self.node_id, header, tree).wait_for_message()

    def echo_message(self, delay_seconds=0):
        """Reply to the next message with its own content, and return any further messages."""
        message = self.download_message(self.exchange_messages())
        time.sleep(delay_seconds)
        return self.exchange_messages([Message(message.content, reply_to=message)], 0).messages_list


def broadcast_content(consortium, timeout_seconds=30):
    """Send `CONTENT` to centre a in a new Flower run, and return the reply."""
    with open_flower_run(consortium.coordinator, timeout_seconds) as grid:
        node_ids = grid.find_online_centres(consortium.coordinator.load_cards())
        ((_, reply),) = Federation(None, grid, node_ids, "").broadcast_message(CONTENT, ("a",))
        return reply


def test_small_query_takes_one_request_in_each_direction(consortium, executor):
    centre, paths = MockCentre(consortium), []
    centre.client._client.event_hooks["request"].append(
        lambda request: paths.append(request.url.path)
    )
    echo = executor.submit(centre.echo_message)
    assert broadcast_content(consortium) == CONTENT
    echo.result()
    assert paths == [long_polling.EXCHANGE_PATH] * 2


def test_query_that_outlasts_the_object_expiry_is_sent_once(consortium, executor, monkeypatch):
    monkeypatch.setattr(EXPIRY_SETTING, 0.1)
    echo = executor.submit(MockCentre(consortium).echo_message, delay_seconds=1.2)
    assert broadcast_content(consortium) == CONTENT
    assert not echo.result()


def test_held_pull_of_a_replaced_connection_takes_no_message(consortium, executor):
    stale_pull = executor.submit(MockCentre(consortium).exchange_messages)
    time.sleep(0.2)
    echo = executor.submit(MockCentre(consortium).echo_message)
    assert broadcast_content(consortium, timeout_seconds=10) == CONTENT
    echo.result()
    with pytest.raises(httpx.HTTPStatusError, match="409"):
        stale_pull.result()


def test_message_of_a_finished_run_is_not_delivered(consortium):
    centre = MockCentre(consortium)
    with pytest.raises(ResumableError, match="No answer from a"):
        broadcast_content(consortium, timeout_seconds=0.1)
    assert not centre.exchange_messages(wait_seconds=0).messages_list


def test_coordinator_names_both_versions_for_a_centre_of_0_2_0(consortium, executor):
    """The mock does as 0.2.0 does: Flower's routes only, and object trees only."""
    centre = MockCentre(consortium)
    node.deactivate_node(centre.client, centre.node_id)
    public_key = consortium.coordinator.load_cards()["a"].flower_key
    centre.client.ActivateNode(
        fleet_pb2.ActivateNodeRequest(public_key=public_key, heartbeat_interval=10)
    )

    def reject_preflight():
        request = fleet_pb2.PullMessagesRequest(node=Node(node_id=centre.node_id))
        while not (response := centre.client.PullMessages(request)).messages_list:
            time.sleep(0.02)
        assert response.message_object_trees[0].children
        message = centre.download_message(response)
        fields = unpack_control_message(message.content)
        assert fields["kind"] == "Preflight" and fields["version"] != "0.2.0"
        error = FedasdError("it runs fedasd 0.2.0, and the coordinator another version.")
        with suppress(httpx.HTTPError):  # the run may finish before the upload does
            node._upload_reply(centre.client, centre.node_id, build_error_reply(message, error))

    rejection = executor.submit(reject_preflight)
    with pytest.raises(ResumableError) as raised:
        broadcast_content(consortium)
    rejection.result()
    assert f"runs fedasd 0.2.0, and the coordinator runs {__version__}. {REMEDY}" in str(
        raised.value
    )


def test_centre_rejects_another_version_with_the_error_code_of_0_2_0(consortium, executor):
    centre = MockCentre(consortium)
    maintenance = SimpleNamespace(run_if_due=lambda: None)
    executor.submit(node._reject_messages, centre.client, centre.node_id, "reason", maintenance)
    try:
        with pytest.raises(SiteFailureError, match="a stopped the study: reason"):
            broadcast_content(consortium)
    finally:
        centre.client.close()  # ends the loop
