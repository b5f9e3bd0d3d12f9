"""Clients for the long-polling routes of `coordinator/superlink.py`."""

import secrets
from collections.abc import Iterable
from urllib.parse import urlencode

from flwr.proto import fleet_pb2, runtime_pb2
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.fleet_http_client import FleetHttpClient

from fedasd import __version__
from fedasd.deploy.transport.versions import UNKNOWN_VERSION, VERSION_HEADER
from fedasd.errors import escape_control_characters

ACTIVATE_PATH = "/v1/fleet/activate-node"
EXCHANGE_PATH = "/v1/fleet/exchange-messages"
REPLIES_PATH = "/v1/runtime/pull-messages"
MAX_WAIT_SECONDS = 20.0  # below the idle timeout of common proxies, which is 30 s or more


class CentreClient(FleetHttpClient):
    """A Fleet API client that sends a reply and waits for the next message in one request."""

    _connection_token = ""

    def fetch_coordinator_version(self) -> str:
        """Return the version of fedasd that the gateway reports."""
        response = self._client.get(f"{self._base_url}/")
        return escape_control_characters(response.headers.get(VERSION_HEADER, UNKNOWN_VERSION))

    def open_connection(self, request: fleet_pb2.ActivateNodeRequest) -> int:
        """Activate the node, which invalidates its earlier connection, and return its id."""
        self._connection_token = secrets.token_hex(8)
        parameters = urlencode({"connection": self._connection_token, "version": __version__})
        return self._unary_unary(
            path=f"{ACTIVATE_PATH}?{parameters}",
            rpc_method="/flwr.proto.Fleet/ActivateNode",
            request=request,
            response_type=fleet_pb2.ActivateNodeResponse,
        ).node_id

    def exchange_messages(
        self, request: fleet_pb2.PushMessagesRequest, wait_seconds: float
    ) -> fleet_pb2.PullMessagesResponse:
        """Push the reply in `request`, if any, and wait up to `wait_seconds` for a message."""
        return self._unary_unary(
            path=f"{EXCHANGE_PATH}?connection={self._connection_token}&wait={wait_seconds:.3f}",
            rpc_method="/flwr.proto.Fleet/PullMessages",
            request=request,
            response_type=fleet_pb2.PullMessagesResponse,
        )


class CoordinatorClient(RuntimeHttpClient):
    """A Runtime API client that can wait for replies."""

    def pull_replies(
        self, message_ids: Iterable[str], wait_seconds: float
    ) -> runtime_pb2.PullAppMessagesResponse:
        """Wait up to `wait_seconds` for the replies to `message_ids`. Return those that arrived."""
        return self._unary_unary(
            path=f"{REPLIES_PATH}?wait={wait_seconds:.3f}",
            rpc_method="/flwr.proto.Runtime/PullMessages",
            request=runtime_pb2.PullAppMessagesRequest(message_ids=list(message_ids)),
            response_type=runtime_pb2.PullAppMessagesResponse,
        )
