"""The console's HTML responses, and the parsing of its forms."""

import secrets
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import Depends, HTTPException, Request
from fastapi.responses import HTMLResponse

from fedasd.deploy.console.access import ConsoleSession
from fedasd.deploy.console.rendering import render_template

MAX_FORM_BYTES = 2**15
PAGE_POLICY = (
    "default-src 'none'; style-src 'nonce-{nonce}'; script-src 'nonce-{nonce}'; img-src data:; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)


def render_page(
    template_name: str, session: ConsoleSession | None, status_code: int = 200, **variables: Any
) -> HTMLResponse:
    """Render a page that may use only its own inline style sheet and script."""
    nonce = secrets.token_urlsafe()
    html = render_template(
        template_name, **{"centre_name": ""} | variables, session=session, nonce=nonce
    )
    policy = PAGE_POLICY.format(nonce=nonce)
    return HTMLResponse(html, status_code, {"Content-Security-Policy": policy})


async def _read_form(request: Request) -> dict[str, str]:
    """Parse a URL-encoded body. FastAPI's own parser would need python-multipart."""
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_FORM_BYTES:
            raise HTTPException(413, f"The form exceeds {MAX_FORM_BYTES:,} bytes.")
    return dict(parse_qsl(body.decode(errors="replace")))


FormFields = Annotated[dict[str, str], Depends(_read_form)]
