"""The console's web application: sign-in, the check of every request, and the response headers."""

import logging
from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from fedasd.deploy.console import routes
from fedasd.deploy.console.access import SIGN_IN_PATH, Authenticator
from fedasd.deploy.console.responses import FormFields, render_page
from fedasd.errors import FedasdError

RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with no-referrer, a form would send "Origin: null"
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
logger = logging.getLogger("fedasd.console")


def create_app(centre_directory: Path, authenticator: Authenticator) -> FastAPI:
    """Create the console of `centre_directory`. Every path but sign-in requires a session."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.centre_directory, app.state.authenticator = centre_directory, authenticator
    app.middleware("http")(_authenticate_request)
    app.post(SIGN_IN_PATH)(_sign_in)
    app.post("/{session_id}/sign-out")(_sign_out)
    app.include_router(routes.router, prefix="/{session_id}")
    for error_type in (FedasdError, OSError, HTTPException, RequestValidationError):
        app.add_exception_handler(error_type, _render_error)
    return app


async def _authenticate_request(
    request: Request, call_next: Callable[[Request], Awaitable[Response]]
) -> Response:
    authenticator: Authenticator = request.app.state.authenticator
    is_trusted = authenticator.is_trusted_source(request)
    request.state.session = authenticator.resume_session(request) if is_trusted else None
    is_sign_in = (request.method, request.scope["path"]) == ("POST", SIGN_IN_PATH)
    if is_trusted and (request.state.session or is_sign_in):
        response = await call_next(request)
    else:
        response = render_page("signed_out.html", None, 403)
    response.headers.update(RESPONSE_HEADERS)
    return response


def _sign_in(request: Request, form: FormFields) -> Response:
    session = request.app.state.authenticator.create_session(form.get("secret", ""))
    if session is None:
        logger.warning("Rejected a sign-in with a wrong secret.")
        return render_page("signed_out.html", None, 403)
    # A redirect would still count as cross-site, so the browser would withhold the cookie.
    response = render_page("signed_in.html", None, url=session.base_path)
    session.set_cookie(response)
    return response


def _sign_out(request: Request, session_id: str) -> Response:
    request.app.state.authenticator.sessions.pop(session_id, None)
    return render_page("signed_out.html", None)


def _render_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status_code, message = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        status_code, message = 400, "The address has an invalid parameter."
    else:
        status_code, message = 500, str(error)
    return render_page("error.html", request.state.session, status_code, message=message)
