"""Control messages: all traffic between coordinator and centres that is not a summed query."""

import json
from typing import Any

import safetensors.numpy
from flwr.app import ConfigRecord, RecordDict

from fedasd.storage import Arrays, serialize_arrays

# Values of a message's `kind` field. They are also written to each centre's message log.
PROPOSE = "Propose"
PREFLIGHT = "Preflight"
KEYS = "Keys"
RESERVE = "Reserve"
RELEASE = "Release"
RECEIPTS = "Receipts"
DELIVER = "Deliver"
CLOSE = "Close"
OUTCOME = "Outcome"
BUDGET = "Budget"

RECORD_KEY = "notice"
ControlMessage = dict[str, Any]


def is_control_message(content: RecordDict) -> bool:
    """Return whether `content` is a control message rather than a query."""
    return RECORD_KEY in content


def pack_control_message(arrays: Arrays | None = None, **fields: Any) -> RecordDict:
    """Serialise the JSON-compatible `fields` and the optional `arrays` into one message."""
    record = ConfigRecord({"json": json.dumps(fields)})
    if arrays:
        record["arrays"] = serialize_arrays(arrays)
    return RecordDict({RECORD_KEY: record})


def unpack_control_message(content: RecordDict) -> ControlMessage:
    """Deserialise a message into its fields, with any arrays under the key `arrays`."""
    record: Any = content[RECORD_KEY]
    arrays = {"arrays": safetensors.numpy.load(record["arrays"])} if "arrays" in record else {}
    return json.loads(record["json"]) | arrays
