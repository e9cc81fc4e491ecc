"""The fixture that puts a mock of S3 on loopback."""

import json
import time
from functools import partial
from types import SimpleNamespace

import pytest
from pyarrow import fs

from raytrain_ocr.files import location
from raytrain_ocr.files.location import Location
from support import s3_mock

STORAGE = Location("s3://bucket/team/runs")
RUN, LEASE = STORAGE / "run", "team/runs/run/lease.json"


@pytest.fixture
def s3(monkeypatch, tmp_path):
    once = fs.AwsStandardS3RetryStrategy(max_attempts=1)
    monkeypatch.setattr(fs, "S3FileSystem", partial(fs.S3FileSystem, retry_strategy=once))
    monkeypatch.setattr(location, "time", SimpleNamespace(monotonic=float, sleep=float))
    with s3_mock.serving() as server:
        for name, value in {
            "HOME": str(tmp_path / "head"),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{server.server_port}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "key",
            "AWS_SECRET_ACCESS_KEY": "secret",
        }.items():
            monkeypatch.setenv(name, value)
        location._bucket.cache_clear()
        yield server
        location._bucket.cache_clear()


def take_over(s3):
    s3.objects[LEASE] = json.dumps({"holder": "other", "until": time.time() + 60}).encode()
    return s3.objects[LEASE]
