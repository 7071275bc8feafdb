"""An HTTP proxy on loopback, as an ingress before an S3 server, that can be made to misbehave."""

import contextlib
import http.client
import http.server
import threading


class Gateway(http.server.ThreadingHTTPServer):
    def __init__(self, port_behind):
        super().__init__(("127.0.0.1", 0), Forwarder)
        self.port_behind = int(port_behind)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refusal = None
        self.tamper = lambda _path, _range, body: body
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @contextlib.contextmanager
    def refusing(self, status, code, methods=("GET", "HEAD", "PUT", "POST", "DELETE")):
        self.refusal = (methods, status, f"<Error><Code>{code}</Code></Error>".encode())
        yield
        self.refusal = None

    def handle_error(self, *_):
        """A client that is killed hangs up in mid-request."""


class Forwarder(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        methods, status, body = self.server.refusal or ((), None, None)
        headers = {}
        if self.command not in methods:
            behind = http.client.HTTPConnection("127.0.0.1", self.server.port_behind)
            with contextlib.closing(behind):
                behind.request(self.command, self.path, sent, dict(self.headers))
                answer = behind.getresponse()
                status, body = answer.status, answer.read()
            headers = dict(answer.getheaders())
            headers.pop("Transfer-Encoding", None)
            body = self.server.tamper(self.path, self.headers.get("Range"), body)
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward
