"""The argument and the process setup that the coordinator and centre commands share."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from fedasd.deploy.shutdown import install_shutdown_handlers

StateDirectory = Annotated[Path, typer.Argument(help="The directory of keys and settings.")]


def configure_service() -> None:
    """Log to stderr, and shut down on SIGTERM or SIGINT."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("fedasd")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    install_shutdown_handlers()
