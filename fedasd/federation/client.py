"""The site's side of a query, and the Flower ClientApp around it."""

import hmac
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedasd.errors import FedasdError, RequestRejectedError, ResumableError
from fedasd.federation import wire
from fedasd.federation.masking import Masker
from fedasd.federation.mechanisms import EncodedReply, Mechanism
from fedasd.federation.query import Query
from fedasd.federation.site import DisclosurePolicy, Site
from fedasd.federation.statistic import Statistic
from fedasd.study.seeds import derive_key


@dataclass(frozen=True)
class Client:
    """A site, with the mechanism and the masks that protect its replies."""

    site: Site
    mechanism: Mechanism
    masker: Masker | None = None
    noise_secret: bytes = b""  # a real centre's, for one private run

    def handle_query(self, query: Query, content: RecordDict) -> RecordDict:
        """Return the message content that replies to `query`, which was unpacked from `content`."""
        return wire.pack_reply(*self.compute_protected_reply(query, content))

    def compute_protected_reply(self, query: Query, content: RecordDict) -> EncodedReply:
        """Release the reply through the mechanism, and mask it."""
        derive_noise_key = partial(self._derive_noise_key, content)
        shapes, chunks = self.mechanism.release_reply(query, self.site, derive_noise_key)
        if self.masker:
            chunks = self.masker.mask_chunks(chunks, wire.hash_query(content))
        return shapes, chunks

    def _derive_noise_key(self, content: RecordDict, statistic: Statistic) -> bytes:
        """Return a key that is the same for a repeated query, and differs for any other."""
        site = self.site
        if site.disclosure is DisclosurePolicy.SIMULATED:
            seed, name = site.study.seed, statistic.wire_name
            return derive_key(seed, "noise", site.seed_key, name, statistic.step)
        if not self.noise_secret:
            raise RequestRejectedError("it has no secret to derive this run's noise from.")
        return hmac.digest(self.noise_secret, wire.hash_query(content).encode(), "sha256")


def format_error_reason(error: Exception) -> str:
    """Return the text of an error reply."""
    return str(error) if isinstance(error, FedasdError) else f"{type(error).__name__}: {error}"


def build_error_reply(message: Message, error: Exception) -> Message:
    """Return the reply to `message` that reports `error` to the coordinator."""
    is_resumable = isinstance(error, ResumableError)
    code = wire.RESUMABLE_SITE_ERROR_CODE if is_resumable else wire.SITE_ERROR_CODE
    return Message(Error(code, format_error_reason(error)), reply_to=message)


def build_client_app(handle_content: Callable[[RecordDict, Context], RecordDict]) -> ClientApp:
    """Return a ClientApp that replies with the result of `handle_content`, or with its error.

    Each query of a batch is handled in turn, as if it had arrived alone.
    """
    app = ClientApp()

    @app.query()
    def handle_message(message: Message, context: Context) -> Message:
        try:
            contents = wire.unpack_batch(message.content)
            replies = [handle_content(content, context) for content in contents]
            return Message(wire.pack_batch(replies), reply_to=message)
        except Exception as error:
            return build_error_reply(message, error)

    return app
