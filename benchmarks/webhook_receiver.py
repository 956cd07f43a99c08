"""A webhook receiver that can be killed, for benchmarks/notifications.py. Its arguments are PORT, SECRET and FILE.

It verifies each request, and appends it to FILE before it responds.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from standardwebhooks import Webhook


def main():
    port, secret, path = sys.argv[1:]

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            payload = Webhook(secret).verify(self.rfile.read(int(self.headers["Content-Length"])), dict(self.headers))
            with open(path, "ab", buffering=0) as file:
                file.write(json.dumps(payload | {"id": self.headers["webhook-id"]}).encode() + b"\n")
            self.send_response_only(204)
            self.end_headers()

    ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()


if __name__ == "__main__":
    main()
