"""Flower HTTP clients that use a proxy only when the caller passes one."""

import os
import ssl
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.request import getproxies, proxy_bypass

import httpx
from flwr.supercore.protobuf.client import ProtobufClient

# On a slow link, an upload can sit in the socket buffers long before its response arrives.
HTTP_TIMEOUT = httpx.Timeout(180, connect=15)
ClientT = TypeVar("ClientT", bound=ProtobufClient)
_environment_lock = threading.Lock()


def get_proxy_url(address: str) -> str | None:
    """Return `https_proxy` or else `all_proxy`, unless `no_proxy` matches the HOST:PORT."""
    proxies = getproxies()
    proxy_url = None if proxy_bypass(address) else proxies.get("https") or proxies.get("all")
    if not proxy_url:
        return None
    return proxy_url if "://" in proxy_url else f"http://{proxy_url}"


def create_http_client(ssl_context: ssl.SSLContext, proxy_url: str | None) -> httpx.Client:
    """Create an httpx client that ignores the environment variables."""
    return httpx.Client(verify=ssl_context, proxy=proxy_url, trust_env=False, timeout=HTTP_TIMEOUT)


def create_flower_client(
    client_type: type[ClientT],
    url: str,
    ssl_context: ssl.SSLContext,
    interceptors: Sequence[Any],
    proxy_url: str | None = None,
) -> ClientT:
    """Create a Flower client whose requests go through `proxy_url`, or directly if it is None.

    Flower builds its own httpx client, which sends even loopback requests to the environment's
    proxy and fails on an unsupported proxy scheme. That client is therefore built with proxies
    disabled, and then replaced.
    """
    with _disable_environment_proxies():
        client = client_type(url, interceptors=interceptors, verify=ssl_context)
    client.close()
    client._client = create_http_client(ssl_context, proxy_url)
    return client


@contextmanager
def _disable_environment_proxies() -> Iterator[None]:
    with _environment_lock:
        previous_value = os.environ.get("no_proxy")
        os.environ["no_proxy"] = "*"
        try:
            yield
        finally:
            if previous_value is None:
                del os.environ["no_proxy"]
            else:
                os.environ["no_proxy"] = previous_value
