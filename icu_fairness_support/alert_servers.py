"""Servers on loopback that receive alerts."""

import contextlib
import email
import email.policy
import http.server
import json
import socket
import socketserver
import threading
import time
import warnings

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult


class _WebhookHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.request_count += 1
        status = server.statuses.pop(0) if server.statuses else 200
        time.sleep(server.delay)
        if status == 200:
            server.accepted_messages.append(body)
        self._send_status(status)

    def do_GET(self):
        """Answer as the login page to which a redirect leads."""
        self._send_status(200)

    def _send_status(self, status):
        self.send_response(status)
        self.send_header("Location", "/login")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class _SmtpHandler(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                content = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.accepted_messages.append(email.message_from_bytes(content, policy=email.policy.default))
            self.wfile.write(b"221 bye\r\n" if line.upper().startswith(b"QUIT") else b"250 ok\r\n")


class RecordingServer(socketserver.ThreadingTCPServer):
    """Responds with each of `statuses` in turn, and then accepts every message."""

    daemon_threads = True

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.host = f"127.0.0.1:{self.server_address[1]}"
        self.statuses, self.accepted_messages, self.request_count, self.delay = [], [], 0, 0

    @property
    def events(self):
        return [body["event"] for body in self.accepted_messages]


@contextlib.contextmanager
def _serve_in_thread(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def serve_webhook(tls=None):
    server = RecordingServer(_WebhookHandler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    return _serve_in_thread(server)


def serve_smtp():
    return _serve_in_thread(RecordingServer(_SmtpHandler))


@contextlib.contextmanager
def serve_smtp_with_login(tls, is_implicit_tls, user, password):
    """Yield the host and the accepted messages of a server that needs TLS and a login."""
    messages = []

    class Handler:
        async def handle_DATA(self, server, session, envelope):
            messages.append(envelope.content)
            return "250 ok"

    def check_login(server, session, envelope, mechanism, login):
        return AuthResult(success=(login.login, login.password) == (user, password), handled=False)

    with socket.create_server(("127.0.0.1", 0)) as probe:  # the controller cannot choose a free port itself
        port = probe.getsockname()[1]
    options = {"ssl_context": tls, "auth_require_tls": False} if is_implicit_tls else {"tls_context": tls}
    with warnings.catch_warnings(action="ignore"):  # it does not count implicit TLS as TLS
        controller = Controller(Handler(), "127.0.0.1", port, authenticator=check_login, auth_required=True, **options)
        controller.start()
        try:
            yield f"127.0.0.1:{port}", messages
        finally:
            controller.stop()


@contextlib.contextmanager
def open_unresponsive_port():
    """Yield a host and port that accepts connections and never responds."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"
