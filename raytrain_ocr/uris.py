"""URIs, and the secrets in them."""

import re
from urllib.parse import urlsplit

from raytrain_ocr.errors import InputError

_TRACKING_SCHEMES = ("http", "https", "sqlite", "postgresql", "mysql", "mssql")


def redact(text: str) -> str:
    """Drops the user, password and query from each URI in `text`."""
    return re.sub(r"(://)(?:\S*@)?([^?\s]*)(?:\?\S*)?", r"\1\2", text)


def without_credentials(place: str) -> str:
    if re.match(r"s3://[^/]*@|s3://.*\?", place):
        raise ValueError(
            "an S3 address holds only the bucket and folder; credentials and the endpoint come "
            "from AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"
        )
    return place


def check_tracking_uri(uri: str | None) -> None:
    if uri and urlsplit(uri).scheme.split("+")[0] not in _TRACKING_SCHEMES:
        raise InputError("tracking.uri must be http(s)://host:port, a database's URI, or null.")
