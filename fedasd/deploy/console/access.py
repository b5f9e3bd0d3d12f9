"""Authentication of the console's requests.

The secret is exchanged once for a session, which has two parts: an id in the URL path, and a token
in a cookie that is limited to that path. A cookie alone would not do, because browsers send it to
every port of 127.0.0.1. A URL alone would not do, because browsers store and print it.
"""

import secrets
import time
from dataclasses import dataclass, field

from fastapi import Request, Response

SIGN_IN_PATH = "/sign-in"
SESSION_TIMEOUT_SECONDS = 3600.0
SAFE_METHODS = ("GET", "HEAD")


@dataclass
class ConsoleSession:
    """One signed-in browser."""

    id: str = field(default_factory=lambda: secrets.token_hex(12))
    token: str = field(default_factory=secrets.token_urlsafe)
    last_request_time: float = field(default_factory=time.time)
    steward_name: str = ""  # from the latest decision, to prefill the next form

    @property
    def base_path(self) -> str:
        """The prefix of every URL path of this session."""
        return f"/{self.id}/"

    @property
    def cookie_name(self) -> str:
        """A name that a page on another port cannot guess, and so cannot shadow."""
        return f"fedasd-{self.id}"

    def set_cookie(self, response: Response) -> None:
        """Add the session's cookie to `response`."""
        response.set_cookie(
            self.cookie_name, self.token, path=self.base_path, httponly=True, samesite="strict"
        )


@dataclass(frozen=True)
class Authenticator:
    """The secret and the sessions of one console process. Neither outlives the process."""

    address: str  # HOST:PORT
    secret: str = field(default_factory=secrets.token_urlsafe)
    sessions: dict[str, ConsoleSession] = field(default_factory=dict)

    @property
    def origin(self) -> str:
        """The origin of the console's own pages."""
        return f"http://{self.address}"

    def is_trusted_source(self, request: Request) -> bool:
        """Return whether the Host, Origin and Sec-Fetch-Site headers of `request` are allowed."""
        headers = request.headers
        if headers.get("host") != self.address:  # DNS rebinding
            return False
        if request.scope["path"] == SIGN_IN_PATH:
            return headers.get("origin", "null") == "null"  # the origin of a file: URL
        if headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
            return False
        if request.method in SAFE_METHODS and "origin" not in headers:
            return True
        return headers.get("origin") == self.origin

    def create_session(self, secret: str) -> ConsoleSession | None:
        """Create a session, or return None if `secret` is wrong."""
        if not secrets.compare_digest(secret.encode(), self.secret.encode()):
            return None
        session = ConsoleSession()
        self.sessions[session.id] = session
        return session

    def resume_session(self, request: Request) -> ConsoleSession | None:
        """Return the unexpired session that the path and the cookie of `request` both identify."""
        session = self.sessions.get(request.scope["path"].removeprefix("/").partition("/")[0])
        if session is None or time.time() - session.last_request_time > SESSION_TIMEOUT_SECONDS:
            return None
        token = request.cookies.get(session.cookie_name, "")
        if not secrets.compare_digest(token.encode(), session.token.encode()):
            return None
        session.last_request_time = time.time()
        return session
