"""The SuperLink process: Flower's application, behind routes that add long polling.

These routes call Flower's own authentication and handlers on the event loop. A pull that finds
nothing awaits an event, so it holds no thread. They also bypass Flower's middleware stack, which
costs more CPU time than a small query does. All other requests go to Flower unchanged.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response, status
from flwr.common.constant import Status
from flwr.proto import fleet_pb2, runtime_pb2
from flwr.proto.task_pb2 import Task
from flwr.server.superlink.utils import check_abort
from flwr.supercore.constant import TASK_TOKEN_HEADER
from flwr.supercore.dependencies.task import authenticate_task
from flwr.supercore.error import http_error_translator
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan, _parse_superlink_lifespan_config
from flwr.superlink.main import create_app
from flwr.superlink.routers.fleet.node_auth import authenticate_node
from flwr.superlink.servicer.fleet import fleet_handlers
from flwr.superlink.servicer.runtime import runtime_handlers
from google.protobuf.message import DecodeError
from starlette.types import Receive, Scope, Send

from fedasd.deploy.transport import long_polling

KEEPALIVE_TIMEOUT_SECONDS = 75  # must exceed that of the upstream in nginx.conf


@dataclass(frozen=True)
class NodeConnection:
    """What a centre reported when it was last activated."""

    token: str
    version: str


class Notifier:
    """Wakes every coroutine that is waiting when `notify_all` is called."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify_all(self) -> None:
        """Wake the current waiters."""
        self._event.set()
        self._event = asyncio.Event()

    async def wait_until(self, deadline: float) -> bool:
        """Wait for a notification, and return False if the loop's clock reaches `deadline`."""
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                return await self._event.wait()
        return False


class LongPollingApp:
    """An ASGI application that serves the message routes, and passes others to `flower_app`."""

    def __init__(self, flower_app: FastAPI) -> None:
        self._flower_app = flower_app
        self._state = flower_app.state.linkstate_factory.state()
        self._connections: dict[int, NodeConnection] = {}
        self._run_ids: set[int] = set()
        self._message_notifier, self._reply_notifier = Notifier(), Notifier()
        self._routes: dict[str, tuple[Any, Callable[[Request, Any], Awaitable[Any]]]] = {
            long_polling.ACTIVATE_PATH: (fleet_pb2.ActivateNodeRequest, self._activate_node),
            long_polling.EXCHANGE_PATH: (fleet_pb2.PushMessagesRequest, self._exchange_messages),
            "/v1/fleet/push-messages": (fleet_pb2.PushMessagesRequest, self._push_reply),
            "/v1/runtime/get-nodes": (runtime_pb2.GetNodesRequest, self._get_nodes),
            "/v1/runtime/push-messages": (runtime_pb2.PushAppMessagesRequest, self._push_messages),
            long_polling.REPLIES_PATH: (runtime_pb2.PullAppMessagesRequest, self._pull_replies),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope["path"] not in self._routes:
            await self._flower_app(scope, receive, send)
            return
        request: Any = Request({**scope, "app": self._flower_app}, receive)
        response = await http_error_translator(request, self._handle_request)
        await response(scope, receive, send)

    async def _handle_request(self, request: Request) -> Response:
        """Parse the body, authenticate the node or the task, and call the route's handler."""
        path = request.scope["path"]
        body_type, handle_route = self._routes[path]
        try:
            body = request.state.protobuf_request = body_type.FromString(await request.body())
        except DecodeError:
            raise HTTPException(status.HTTP_400_BAD_REQUEST, "Invalid protobuf payload") from None
        if path.startswith("/v1/fleet/"):
            authenticate_node(request)
        else:
            token = request.headers.get(TASK_TOKEN_HEADER)
            request.state.task = authenticate_task(request, token, self._state)
        result = await handle_route(request, body)
        return Response(result.SerializeToString(), media_type=PROTOBUF_MEDIA_TYPE)

    async def _activate_node(
        self, request: Request, body: fleet_pb2.ActivateNodeRequest
    ) -> fleet_pb2.ActivateNodeResponse:
        response = fleet_handlers.activate_node(body, self._state)
        parameters = request.query_params
        self._connections[response.node_id] = NodeConnection(
            parameters.get("connection", ""), parameters.get("version", "")
        )
        return response

    async def _exchange_messages(
        self, request: Request, body: fleet_pb2.PushMessagesRequest
    ) -> fleet_pb2.PullMessagesResponse:
        """Store the centre's reply, if it sent one, and wait for its next message."""
        if body.messages_list and not self._is_finished(body.messages_list[0].metadata.run_id):
            await self._push_reply(request, body)
        deadline, token = _get_deadline(request), request.query_params.get("connection")
        pull_request = fleet_pb2.PullMessagesRequest(node=body.node)
        while True:
            # A pull removes the message, so a killed centre's request must not outlive its restart.
            connection = self._connections.get(body.node.node_id)
            if connection is None or connection.token != token:
                raise HTTPException(status.HTTP_409_CONFLICT, "The node has a newer connection")
            response = fleet_handlers.pull_messages(
                pull_request, self._state, self._state.object_store
            )
            if response.messages_list:
                if not self._is_finished(response.messages_list[0].metadata.run_id):
                    return response
            elif not await self._message_notifier.wait_until(deadline):
                return response

    async def _push_reply(
        self, request: Request, body: fleet_pb2.PushMessagesRequest
    ) -> fleet_pb2.PushMessagesResponse:
        response = fleet_handlers.push_messages(body, self._state)
        self._reply_notifier.notify_all()
        return response

    async def _get_nodes(
        self, request: Request, body: runtime_pb2.GetNodesRequest
    ) -> runtime_pb2.GetNodesResponse:
        """List the online nodes. The otherwise unused `name` holds each one's fedasd version."""
        response = runtime_handlers.get_nodes(body, self._state, request.state.task)
        for node in response.nodes:
            node.name = self._connections[node.node_id].version
        return response

    async def _push_messages(
        self, request: Request, body: runtime_pb2.PushAppMessagesRequest
    ) -> runtime_pb2.PushAppMessagesResponse:
        task: Task = request.state.task
        if task.run_id not in self._run_ids:
            # Flower frees a finished run's messages and objects only when its status is checked.
            self._run_ids = {run_id for run_id in self._run_ids if not self._is_finished(run_id)}
            self._run_ids.add(task.run_id)
        response = runtime_handlers.push_messages(body, self._state, task)
        self._message_notifier.notify_all()
        return response

    async def _pull_replies(
        self, request: Request, body: runtime_pb2.PullAppMessagesRequest
    ) -> runtime_pb2.PullAppMessagesResponse:
        """Wait for all the replies. Return early on an error, or a reply that needs downloading."""
        deadline, pending_ids = _get_deadline(request), set(body.message_ids)
        response = runtime_pb2.PullAppMessagesResponse()
        while True:
            pull_request = runtime_pb2.PullAppMessagesRequest(message_ids=list(pending_ids))
            replies = runtime_handlers.pull_messages(pull_request, self._state, request.state.task)
            response.MergeFrom(replies)
            pending_ids -= {reply.metadata.reply_to_message_id for reply in replies.messages_list}
            if (
                not pending_ids
                or any(reply.HasField("error") for reply in replies.messages_list)
                or any(tree.children for tree in replies.message_object_trees)
                or not await self._reply_notifier.wait_until(deadline)
            ):
                return response

    def _is_finished(self, run_id: int) -> bool:
        """Return whether the Flower run has finished. If so, Flower also deletes its messages."""
        return check_abort(run_id, [Status.FINISHED], self._state) is not None


class SuperLinkServer(uvicorn.Server):
    """A server that exits at once on a signal. Its state is in memory, and held pulls can drop."""

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        os._exit(0)


def _get_deadline(request: Request) -> float:
    """Return the loop time at which a pull ends, from the request's `wait` parameter in seconds."""
    wait_seconds = float(request.query_params.get("wait", 0))
    return asyncio.get_running_loop().time() + min(long_polling.MAX_WAIT_SECONDS, wait_seconds)


def create_server() -> SuperLinkServer:
    """Create the server from the command line, whose options are those of `flower-superlink`."""
    flower_config = _parse_superlink_lifespan_config()
    config = uvicorn.Config(
        LongPollingApp(create_app(flower_config, SuperLinkLifespan)),
        host=flower_config.host,
        port=flower_config.port,
        ssl_keyfile=flower_config.ssl_keyfile,
        ssl_certfile=flower_config.ssl_certfile,
        timeout_keep_alive=KEEPALIVE_TIMEOUT_SECONDS,
        ws="none",
        proxy_headers=False,
        log_level="error",
        access_log=False,
    )
    return SuperLinkServer(config)


if __name__ == "__main__":
    create_server().run()
