"""Transfer of Flower messages: small ones inline, and large ones as a tree of objects.

An inline message keeps its content in the request that announces it, with an object tree of one
node. That object is never pushed or pulled. Flower expires an unpushed object only when it is
pushed or pulled, so an inline message waits for its reply for as long as any other.
"""

import logging
import secrets
import time
from collections.abc import Callable
from typing import Any, cast

from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as ProtoMessage
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_confirm_message_received_fn_protobuf,
    make_pull_object_fn_protobuf,
    make_push_object_fn_protobuf,
)
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectPushError,
    ObjectUnavailableError,
    inflate_object_from_contents,
)

# The peer stopped during a transfer. The coordinator recovers by resending the message.
TRANSFER_ERRORS = (ObjectPullError, ObjectPushError)
MAX_INLINE_BYTES = 2**20
STALL_TIMEOUT_SECONDS = 20.0
MIN_POLL_INTERVAL_SECONDS = 0.015
MAX_POLL_INTERVAL_SECONDS = 1.0

logging.getLogger("httpx").setLevel(logging.WARNING)


def is_small_message(message: Message) -> bool:
    """Return whether `message` is an error, or its content is within `MAX_INLINE_BYTES`."""
    if message.has_error():
        return True
    records: Any = message.content.values()  # Flower's `count_bytes` raises on an empty value
    return sum(len(value) for record in records for value in record.values()) <= MAX_INLINE_BYTES


def pack_inline_messages(messages: list[Message]) -> tuple[list[ProtoMessage], list[ObjectTree]]:
    """Assign each message an id, and return the messages and object trees of a push request."""
    for message in messages:
        message.metadata.__dict__["_message_id"] = secrets.token_hex(32)
    trees = [ObjectTree(object_id=message.metadata.message_id) for message in messages]
    return list(map(message_to_proto, messages)), trees


def upload_messages(
    client: Any, node_id: int, messages: list[Message], push_headers: Callable[[list, list], Any]
) -> None:
    """Upload `messages` as object trees, from the node `node_id`.

    `push_headers(headers, object_trees)` must return a response that lists the missing objects.
    """
    with no_object_id_recompute():
        objects: dict[str, Any] = {}
        for message in messages:
            message.metadata.__dict__["_message_id"] = message.object_id
            objects |= get_all_nested_objects(message)
        headers = [message_to_proto(remove_content_from_message(message)) for message in messages]
        response = push_headers(headers, [get_object_tree(message) for message in messages])
        run_id = messages[0].metadata.run_id
        push_object = make_push_object_fn_protobuf(
            client.PushObject, Node(node_id=node_id), run_id, response.session_id
        )
        for object_id in response.objects_to_push:
            push_object(object_id, objects[object_id].deflate())


class MessageDownload:
    """An incremental download of one message, which the sender may still be uploading."""

    def __init__(self, client: Any, node_id: int, header: ProtoMessage, tree: ObjectTree) -> None:
        node, run_id = Node(node_id=node_id), header.metadata.run_id
        self._inline_message = None if tree.children else message_from_proto(header)
        self._pull_object = make_pull_object_fn_protobuf(client.PullObject, node, run_id)
        self._confirm_receipt = make_confirm_message_received_fn_protobuf(
            client.ConfirmMessageReceived, node, run_id
        )
        self._root_id = tree.object_id
        self._contents: dict[str, bytes] = {}
        object_ids = (subtree.object_id for subtree in iterate_object_tree(tree))
        self._missing_ids = list(dict.fromkeys(object_ids))
        self.last_progress_time = time.monotonic()

    def poll_message(self) -> Message | None:
        """Fetch the available objects without blocking. Return the message once it is complete."""
        if self._inline_message:
            return self._inline_message
        while self._missing_ids:
            object_id = self._missing_ids[0]
            try:
                self._contents[object_id] = self._pull_object(object_id)
            except ObjectUnavailableError:
                return None
            self._missing_ids.pop(0)
            self.last_progress_time = time.monotonic()
        self._confirm_receipt(self._root_id)
        message = cast(Message, inflate_object_from_contents(self._root_id, self._contents))
        message.metadata.__dict__["_message_id"] = self._root_id
        return message

    def wait_for_message(self) -> Message:
        """Block until the message is complete.

        Raise `ObjectPullError` after `STALL_TIMEOUT_SECONDS` without progress. This suits only
        the coordinator's messages: it uploads over loopback, so a stall means that it has stopped.
        """
        while (message := self.poll_message()) is None:
            idle_seconds = time.monotonic() - self.last_progress_time
            if idle_seconds > STALL_TIMEOUT_SECONDS:
                raise ObjectPullError(self._root_id, "the upload stalled")
            time.sleep(get_poll_interval(idle_seconds))
        return message


def get_poll_interval(idle_seconds: float) -> float:
    """Return the seconds until the next poll, backing off in proportion to `idle_seconds`."""
    return min(MAX_POLL_INTERVAL_SECONDS, max(MIN_POLL_INTERVAL_SECONDS, idle_seconds / 4))
