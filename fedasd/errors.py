"""Errors that users can act on, and the formatting of their messages."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

# Control characters, line and paragraph separators, bidirectional controls, and what XML forbids.
_UNPRINTABLE_PATTERN = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def escape_control_characters(text: str) -> str:
    """Replace the control characters in `text` with escape sequences, so that it is one line."""
    return _UNPRINTABLE_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


class FedasdError(Exception):
    """A one-line error that states the location and the remedy, and no person's values."""

    def __init__(self, message: str) -> None:
        super().__init__(escape_control_characters(message))


class RequestRejectedError(FedasdError):
    """An error that also contains no id or path, so a centre may send it to the coordinator."""


class ResumableError(FedasdError):
    """An error whose cause is temporary. Any other `FedasdError` closes a deployed run."""


class TemporaryRejectionError(RequestRejectedError, ResumableError):
    """A rejection whose cause a steward can fix without invalidating the run's approval."""


class SiteFailureError(FedasdError):
    """The error replies of `site_names`, which repeating the message would not change."""

    def __init__(self, message: str, site_names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.site_names = sorted(site_names)


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `valid_names`, or "" if none is close."""
    names_by_key = {valid_name.casefold(): valid_name for valid_name in valid_names}
    matches = get_close_matches(name.casefold(), names_by_key, n=1)
    return f" Did you mean {names_by_key[matches[0]]!r}?" if matches else ""
