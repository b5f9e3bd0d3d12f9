"""The console's process: a loopback socket, and the file through which a steward signs in."""

import logging
import os
import socket
import threading
import webbrowser
from functools import partial
from pathlib import Path

import uvicorn
from filelock import FileLock, Timeout

from fedasd.deploy.centre.store import CentreStore
from fedasd.deploy.console.access import SIGN_IN_PATH, Authenticator
from fedasd.deploy.console.app import create_app
from fedasd.deploy.console.rendering import render_template
from fedasd.deploy.shutdown import register_cleanup
from fedasd.errors import FedasdError
from fedasd.storage import write_atomically

LOOPBACK_HOST = "127.0.0.1"
SIGN_IN_FILE, CONSOLE_LOCK_FILE = "console.html", "console.lock"
logger = logging.getLogger("fedasd.console")


def run_console(
    centre_directory: Path, port: int, opens_browser: bool, sign_in_directory: Path | None = None
) -> None:
    """Serve the console until interrupted. If it is already running, only open the browser.

    A `port` of 0 selects a free one. The sign-in file is owner-only in `centre_directory`, unless
    `sign_in_directory` is given: that directory's group may then sign in too.
    """
    CentreStore(centre_directory)  # validates the directory
    if sign_in_directory and os.name == "posix" and sign_in_directory.stat().st_mode & 0o027:
        raise FedasdError(
            f"--sign-in-directory {sign_in_directory}: other users must have no access, and its "
            "group must not write. Set its mode to 2750."
        )
    sign_in_path = (sign_in_directory or centre_directory).resolve() / SIGN_IN_FILE
    try:
        lock = FileLock(centre_directory / CONSOLE_LOCK_FILE).acquire(timeout=0)
    except Timeout:
        logger.info("The console is already running. To sign in, open %s", sign_in_path)
        if opens_browser:
            webbrowser.open(sign_in_path.as_uri())
        return
    with lock, _bind_loopback(port) as listener:
        # The secret is new at each start, so a file that a killed process left behind is harmless,
        # even if another user then listens on its port.
        authenticator = Authenticator(f"{LOOPBACK_HOST}:{listener.getsockname()[1]}")
        config = uvicorn.Config(
            create_app(centre_directory, authenticator),
            log_level="warning",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=5,
            ws="none",
        )
        with register_cleanup(partial(sign_in_path.unlink, missing_ok=True)):
            _write_sign_in_file(sign_in_path, authenticator, is_shared=bool(sign_in_directory))
            logger.info("The console is running. To sign in, open %s", sign_in_path)
            if opens_browser:
                # Other users can read the browser's command line, so it gets the file's path only.
                uri = sign_in_path.as_uri()
                threading.Thread(target=webbrowser.open, args=(uri,), daemon=True).start()
            uvicorn.Server(config).run([listener])


def _bind_loopback(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK_HOST, port))
    except OSError as error:
        raise FedasdError(
            f"--port {port}: {error.strerror}. Specify another port, or omit --port."
        ) from None


def _write_sign_in_file(path: Path, authenticator: Authenticator, is_shared: bool) -> None:
    """Write a page that posts the secret to the console when it is opened."""
    html = render_template(
        "sign_in_file.html", url=authenticator.origin + SIGN_IN_PATH, secret=authenticator.secret
    )
    write_atomically(path, html.encode(), private=True)
    if is_shared and os.name == "posix":
        os.chown(path, -1, path.parent.stat().st_gid)
        path.chmod(0o640)
