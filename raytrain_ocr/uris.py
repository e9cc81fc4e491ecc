"""URIs, and the secrets in them.

People paste a password without percent-encoding it. A URI parser then takes a part of it for the
host or the path, or quotes it in an error. So the password is cut out here, before any parser.
"""

import re
from urllib.parse import parse_qsl, quote, unquote, unquote_to_bytes, urlsplit

from raytrain_ocr.errors import InputError, missing_package

_SERVERS = ("http", "https")
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
# A password may hold any character, so it ends at the last @.
_LOGIN = re.compile(r"(?<=://)([^/:\n]*:.*|[^/\s]*)@", re.DOTALL)
# Here the last @ may end a password that holds a slash, or may belong to the path.
_HOST_AND_PATH = re.compile(r"([^/]*@)?([\w.-]+|\[[\w:.]+\])(:\d+)?/")
_QUERY = re.compile(r"[?#][^\s?#/=]+=")
_FROM_THE_QUERY_ON = re.compile(rf"(://.*?){_QUERY.pattern}.*")
_BARE_TOKEN = re.compile(r"(?<!s3)(://[^/\s]\S*?)[?#]\S*")  # In a mere path, both are letters.
# What follows the colon is no port, so it may be a password whose @ is missing.
_NO_PORT = re.compile(r"(?<=://)[^/:\s\[]*:(?!\d*[).,;:'\"`\]]*(?:[/\s]|$)).*")
_HIDDEN = "***"


def redact(text: str, uri: str | None = None) -> str:
    """Drops the user, password and query from each URI in `text`.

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
    """Returns the path or address of a file. Not a ValueError, to which pydantic adds the input."""
    if redact(place) != place:
        raise InputError(
            f"The address {redact(place)} was given with credentials or a query. Leave them out: "
            "for S3, credentials and the endpoint come from AWS_ACCESS_KEY_ID, "
            "AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
        )
    return place


def percent_encode(uri: str) -> str:
    """The URI with its user and password in the form that every library reads alike."""

    def encode(login: re.Match[str]) -> str:
        parts = (part.encode(errors="surrogateescape") for part in login[1].split(":", 1))
        return ":".join(quote(unquote_to_bytes(part), safe="") for part in parts) + "@"

    return _LOGIN.sub(encode, uri, count=1)


def is_server(uri: str) -> bool:
    """Whether a tracking URI is that of an MLflow server, and not of a database."""
    return uri.partition("://")[0].lower() in _SERVERS


def check_tracking_uri(uri: str | None) -> None:
    if not uri:
        return
    scheme, separator, _ = uri.partition("://")
    if not separator or not (is_server(uri) or scheme.partition("+")[0] in _DATABASES):
        raise InputError("tracking.uri must be http(s)://host:port, a database's URI, or null.")
    if (login := _LOGIN.search(uri)) and _HOST_AND_PATH.match(login[1]):
        raise InputError(
            "tracking.uri has an @ after a slash. Its host is not clear until you percent-encode "
            "the password, and any @ in the path (@ is %40, and / is %2F)."
        )
    try:
        parts = urlsplit(percent_encode(uri))
        _ = parts.port  # It is parsed only when asked for.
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
    from sqlalchemy import exc, make_url  # Slow to import.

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
    password = login[1].rpartition(":")[2] if login else ""  # Or a token in the user's place.
    values = (value for _, value in parse_qsl(uri.partition("?")[2]))
    return {password, unquote(password), *values} - {""}
