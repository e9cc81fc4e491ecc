"""Arrow's real S3 client, against a server on loopback that has bad moments."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from pyarrow import fs

from raytrain_ocr import location
from raytrain_ocr.location import Location


@pytest.fixture
def statuses(monkeypatch):
    """What the server answers next. After those, it has every object."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    waiting = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(waiting.pop(0) if waiting else 200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        system = fs.S3FileSystem(
            anonymous=True,
            region="us-east-1",
            endpoint_override=f"http://127.0.0.1:{server.server_port}",
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )
        monkeypatch.setattr(location, "_bucket", lambda name: system)
        monkeypatch.setattr(location, "time", SimpleNamespace(monotonic=float, sleep=float))
        yield waiting
        server.shutdown()


def test_an_outage_is_waited_out_and_a_refusal_is_not(statuses):
    statuses += [500, 502, 503, 504, 429, 408]
    assert Location.of("s3://bucket/file").exists()
    statuses.append(403)
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        Location.of("s3://bucket/file").exists()
