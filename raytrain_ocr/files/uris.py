"""Checks URIs, and removes the secrets in them.

Users paste passwords without percent-encoding them. A URI parser then takes part of the password
for the host or the path, or quotes it in an error. So regular expressions find the password first.
"""

import re
from urllib.parse import parse_qsl, quote, unquote, unquote_to_bytes, urlsplit

from raytrain_ocr.errors import InputError, missing_package

_SERVERS = ("http", "https")
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
# A password may hold any character, so it ends at the last @.
_LOGIN = re.compile(r"(?<=://)([^/:\n]*:.*|[^/\s]*)@", re.DOTALL)
# A login that starts like this is ambiguous: its @ may end a password or be part of the path.
_HOST_AND_PATH = re.compile(r"([^/]*@)?([\w.-]+|\[[\w:.]+\])(:\d+)?/")
_QUERY = re.compile(r"[?#][^\s?#/=]+=")
_FROM_THE_QUERY_ON = re.compile(rf"(://.*?){_QUERY.pattern}.*")
# A token may follow ? or # without a name. In a file path or S3 key, they are ordinary characters.
_BARE_TOKEN = re.compile(r"(?<!s3)(://[^/\s]\S*?)[?#]\S*")
# If the text after the colon is not a port, it may be a password whose @ is missing.
_NO_PORT = re.compile(r"(?<=://)[^/:\s\[]*:(?!\d*[).,;:'\"`\]]*(?:[/\s]|$)).*")
_HIDDEN = "***"


def redact(text: str, uri: str | None = None) -> str:
    """Returns `text` without the user, password and query of each URI in it.

    The secrets of `uri` are also hidden where they stand alone, as in a database driver's error.
    """
    login = _LOGIN.search(text)
    if login and _QUERY.search(login[0]):  # Either the password or the query holds an @.
        text = text[: login.start()] + _HIDDEN
    text = _FROM_THE_QUERY_ON.sub(r"\1", _LOGIN.sub("", text))
    text = _NO_PORT.sub(_HIDDEN, _BARE_TOKEN.sub(r"\1", text))
    for secret in sorted(_secrets(uri or ""), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", _HIDDEN, text)
    return text


def reject_credentials(place: str) -> str:
    """Returns `place` unchanged, or raises InputError if it has credentials or a query.

    The error is not a ValueError, because pydantic would add the input, with its secret, to that.
    """
    if redact(place) != place:
        raise InputError(
            f"The address {redact(place)} was given with credentials or a query. Leave them out: "
            "for S3, credentials and the endpoint come from AWS_ACCESS_KEY_ID, "
            "AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
        )
    return place


def percent_encode(uri: str) -> str:
    """Returns the URI with its user and password encoded, so that all libraries parse it alike."""

    def encode(login: re.Match[str]) -> str:
        parts = (part.encode(errors="surrogateescape") for part in login[1].split(":", 1))
        return ":".join(quote(unquote_to_bytes(part), safe="") for part in parts) + "@"

    return _LOGIN.sub(encode, uri, count=1)


def is_server(uri: str) -> bool:
    """Returns whether a tracking URI names an MLflow server rather than a database."""
    return uri.partition("://")[0].lower() in _SERVERS


def check_tracking_uri(uri: str | None) -> None:
    """Raises InputError if MLflow cannot use `tracking.uri`. No message shows its secrets."""
    if not uri:
        return
    scheme, separator, _ = uri.partition("://")
    if not separator or not (is_server(uri) or scheme.partition("+")[0] in _DATABASES):
        raise InputError(
            "tracking.uri must be http(s)://host:port, a database's URI, or null. Its default is "
            "MLFLOW_TRACKING_URI."
        )
    if (login := _LOGIN.search(uri)) and _HOST_AND_PATH.match(login[1]):
        raise InputError(
            "tracking.uri has an @ after a slash. Its host is not clear until you percent-encode "
            "the password, and any @ in the path (@ is %40, and / is %2F)."
        )
    try:
        parts = urlsplit(percent_encode(uri))
        _ = parts.port  # The port is only validated when it is accessed.
    except ValueError:
        parts = None
    if not parts or redact(uri).endswith(_HIDDEN) or (is_server(uri) and not parts.hostname):
        raise InputError(
            "tracking.uri cannot be parsed. Write it as scheme://user:password@host:port/path, and "
            "percent-encode the password and the values of a query (@ is %40, and ? is %3F)."
        )
    if not is_server(uri):
        _check_driver(uri)
    elif parts.query or parts.fragment:
        raise InputError(
            "MLflow cannot send the query in tracking.uri to a server. Leave it out, and put a "
            "token in MLFLOW_TRACKING_TOKEN."
        )


def _check_driver(uri: str) -> None:
    from sqlalchemy import exc, make_url  # It is slow to import.

    try:
        dialect = make_url(percent_encode(uri)).get_dialect()
    except exc.ArgumentError:
        raise InputError("tracking.uri names a driver that SQLAlchemy does not know.") from None
    try:
        dialect.import_dbapi()
    except ImportError:
        raise InputError(f"tracking.uri {missing_package(dialect.driver)}") from None


def _secrets(uri: str) -> set[str]:
    uri = percent_encode(uri)
    login = _LOGIN.search(uri)
    password = login[1].rpartition(":")[2] if login else ""  # Without a colon, it is a token.
    values = (value for _, value in parse_qsl(uri.partition("?")[2]))
    return {password, unquote(password), *values} - {""}
