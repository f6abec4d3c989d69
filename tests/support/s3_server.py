"""moto's S3 server on loopback, behind a switch that makes it fail."""

import logging
import threading
import uuid

import boto3
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


class S3:
    """`answers` gets each request's method and path, and may return a status in place of the server's answer."""

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app, self.requests, self.answers = DomainDispatcherApplication(create_backend_app), [], lambda *_: None
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        url, self.bucket = f"http://127.0.0.1:{self._server.port}", f"b{uuid.uuid4().hex[:8]}"
        self.url, self.secret = f"s3://{self.bucket}", "dummy-secret-key"
        self.env = {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "127.0.0.1",
        }
        self.client = boto3.client(
            "s3", "us-east-1", endpoint_url=url, aws_access_key_id="dummy", aws_secret_access_key="dummy"
        )
        self.client.create_bucket(Bucket=self.bucket)

    def put(self, key, data):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def names(self, prefix=""):
        return [
            each["Key"] for each in self.client.list_objects_v2(Bucket=self.bucket, Prefix=prefix).get("Contents", ())
        ]

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _serve(self, environ, respond):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        if "aiobotocore" not in environ.get("HTTP_USER_AGENT", ""):  # so it is the test's own
            return self._app(environ, respond)
        self.requests.append((method, path, environ.get("HTTP_RANGE")))
        if status := self.answers(method, path):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            respond(f"{status} No", [("Content-Type", "application/xml")])
            code = "InvalidAccessKeyId" if status == 403 else "ServiceUnavailable"
            return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
        return self._app(environ, respond)
