"""Detection of a centre and a coordinator that run different versions of fedasd.

No other message format is shared between versions. The version request, and the error that
answers it, travel as object trees over Flower's own routes, which every version supports.
"""

import re

from flwr.app import Error, Message, RecordDict
from flwr.app.message import make_message

from fedasd import __version__
from fedasd.deploy.transport import control_messages
from fedasd.federation.wire import RESUMABLE_SITE_ERROR_CODE

VERSION_HEADER = "fedasd-version"  # of the gateway's response to `GET /`
VERSION_PATTERN = re.compile(r"runs fedasd ([\w.+]+),")
UNKNOWN_VERSION = "(version unknown)"
REMEDY = "Install the same version on both, and restart `serve`."


def format_version_mismatch(centre_version: str, coordinator_version: str) -> str:
    """Return the reason that a centre of another version gives for rejecting a message."""
    return (
        f"the centre runs fedasd {centre_version}, and the coordinator runs "
        f"{coordinator_version}. {REMEDY}"
    )


def pack_version_request() -> RecordDict:
    """Return a message that a centre of any version rejects with an error naming its version."""
    return control_messages.pack_control_message(kind=control_messages.PREFLIGHT, version=None)


def complete_version_error(reply: Message) -> Message:
    """Return a reply to `pack_version_request` as an error with both versions and the remedy."""
    reason = str(reply.error.reason) if reply.has_error() else ""
    if REMEDY not in reason:
        match = VERSION_PATTERN.search(reason)
        reason = format_version_mismatch(match[1] if match else UNKNOWN_VERSION, __version__)
    return make_message(reply.metadata, error=Error(RESUMABLE_SITE_ERROR_CODE, reason))
