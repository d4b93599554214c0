"""S3 on the loopback address: moto, behind a layer that can fail on request."""

import itertools
import logging
import threading
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlencode

import pytest

SECRET = "not-a-real-secret-0123456789"
_buckets = itertools.count()


class ObjectStore:
    """`fault`, if set, is given each request's method, path and query, and may return a status."""

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = DomainDispatcherApplication(create_backend_app)
        self.server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.fault, self.page = None, 1000
        # botocore's own retries are off, so that ours are what is tested.
        self.options = {
            "endpoint_url": f"http://127.0.0.1:{self.server.server_port}",
            "key": "tester",
            "secret": SECRET,
            "config_kwargs": {"retries": {"total_max_attempts": 1}, "proxies": {}},
        }

    @property
    def files(self):
        import s3fs

        return s3fs.S3FileSystem(**self.options, use_listings_cache=False)

    def new_url(self):
        self.fault, self.page = None, 1000
        self.files.mkdir(bucket := f"bucket-{next(_buckets)}")
        return f"s3://{bucket}/run"

    def _serve(self, request, respond):
        query = dict(parse_qsl(request["QUERY_STRING"], keep_blank_values=True))
        status = self.fault and self.fault(request["REQUEST_METHOD"], request["PATH_INFO"], query)
        if status:
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            code = "AccessDenied" if status == 403 else "ServiceUnavailable"
            respond(f"{status} {code}", [("Content-Type", "application/xml")])
            return [f"<Error><Code>{code}</Code><Message>No {SECRET}</Message></Error>".encode()]
        if "list-type" in query:
            request["QUERY_STRING"] = urlencode({"max-keys": self.page, **query})
        return self._moto(request, respond)


@contextmanager
def running():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        s3 = ObjectStore()
        threading.Thread(target=s3.server.serve_forever, daemon=True).start()
        try:
            yield s3
        finally:
            s3.server.shutdown()
