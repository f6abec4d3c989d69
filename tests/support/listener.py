"""A local web service that Apprise can post to."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


@contextlib.contextmanager
def listening(refusals=0):
    """Gives its URL, and a list that gets each notice."""
    notices, answers = [], [503] * refusals

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            notice = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            notices.extend([] if answers else [notice])
            self.send_response(answers.pop() if answers else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"json://127.0.0.1:{server.server_port}/s3cret", notices
        finally:
            server.shutdown()
