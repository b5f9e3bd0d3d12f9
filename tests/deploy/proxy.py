"""An HTTP CONNECT proxy that tunnels only to listed loopback ports, with an upload rate limit."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress

UNLIMITED_BYTES_PER_SECOND = 1e12


class TunnelHandler(socketserver.StreamRequestHandler):
    rbufsize = 0  # a buffered read of the headers would consume tunnelled bytes

    def handle(self):
        host, port = self.rfile.readline().split()[1].decode().split(":")
        while self.rfile.readline().strip():
            pass
        if host != "127.0.0.1" or int(port) not in self.server.allowed_ports:
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
            return
        with suppress(OSError), socket.create_connection((host, int(port))) as upstream:
            for connection in (upstream, self.connection):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(
                target=self.copy_stream, args=(upstream, self.connection), daemon=True
            ).start()
            self.copy_stream(self.connection, upstream, is_upload=True)

    def copy_stream(self, source, destination, is_upload=False):
        with suppress(OSError):
            while chunk := source.recv(2**14):
                if is_upload:
                    self.server.uploaded_bytes += len(chunk)
                    time.sleep(len(chunk) / self.server.bytes_per_second)
                destination.sendall(chunk)
            destination.shutdown(socket.SHUT_WR)


class ProxyServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    block_on_close = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), TunnelHandler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.allowed_ports = set()
        self.uploaded_bytes = 0
        self.bytes_per_second = UNLIMITED_BYTES_PER_SECOND


@contextmanager
def start_proxy():
    """Yield a running `ProxyServer` that initially allows no port."""
    with ProxyServer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
