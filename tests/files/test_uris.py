"""No secret of a URI is shown or stored."""

import re
import sys
import traceback
from urllib.parse import unquote, urlsplit

import pytest
import sqlalchemy
from hypothesis import example, given
from hypothesis import strategies as st

from raytrain_ocr import InputError, Reader, load_config
from raytrain_ocr.data.storage.packing import pack_into
from raytrain_ocr.files import uris
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.uris import check_tracking_uri, redact

passwords = st.text(" []@/#?:&'\"\\+é", max_size=4).map(lambda middle: f"hun{middle}ter2")


def refusal(call, *arguments):
    """The message, once it is sure that not even the traceback holds the secret."""
    with pytest.raises(InputError) as caught:
        call(*arguments)
    shown = "".join(traceback.format_exception(caught.value))
    assert "hun" not in shown and "ter2" not in shown
    return str(caught.value)


@given(passwords)
@example("hun ter2")
@example("[hunter2]")
def test_any_password_is_hidden_and_reaches_the_server(password):
    uri = f"http://me@corp:{password}@host:5000/path"
    if re.search(r"@[é.]+/", password):  # This could be a host and its path.
        assert "not clear" in refusal(check_tracking_uri, uri)
        return
    check_tracking_uri(uri)
    assert (
        load_config({"tracking": {"uri": uri}}).public()["tracking"]
        == (load_config({"tracking": {"uri": "http://host:5000/path"}}).public()["tracking"])
    )
    assert redact(f"Cannot reach {uri} today.") == "Cannot reach http://host:5000/path today."
    parts = urlsplit(uris.percent_encode(uri))
    assert (unquote(parts.username), unquote(parts.password)) == ("me@corp", password)
    url = sqlalchemy.make_url(uris.percent_encode(f"postgresql://me:{password}@host/db"))
    assert (url.password, url.host, url.database) == (password, "host", "db")
    assert redact(f'Wrong password "{password}".', uri) == 'Wrong password "***".'


@pytest.mark.parametrize(
    ("uri", "advice"),
    [
        ("http://me:hun?a=ter2@host", "percent-encode"),
        ("postgresql://me:hun@host/db?user=me@corp&password=ter2", "percent-encode"),
        ("postgresql://me:hunter2/db", "percent-encode"),
        ("http://me:hunter2@[host", "percent-encode"),
        ("http://me:hunter2@host:5001/user/me@corp.org/proxy", "%40"),
        ("http://host:5000/user/me@corp.org/proxy", "%40"),
        ("https://host/?token=hun ter2", "MLFLOW_TRACKING_TOKEN"),
        ("https://host/?hunter2", "MLFLOW_TRACKING_TOKEN"),
        ("postgres://me:[hunter2]@host", "must be"),
        ("postgresql+other://me:hunter2@host", "driver"),
    ],
)
def test_a_uri_that_cannot_be_used_is_refused_without_being_shown(uri, advice):
    assert advice in refusal(check_tracking_uri, uri)
    assert "hun" not in redact(uri) and "ter2" not in redact(uri)


@pytest.mark.parametrize(
    "place",
    ["s3://key:hunter2@bucket/a", "s3://key:hun/ter2+@bucket/a", "s3://bucket/a?key=hunter2"],
)
def test_credentials_in_the_address_of_a_file_are_refused(place, tmp_path):
    data, out = load_config().data, Location.of(tmp_path / "out")
    for call in (
        Location.of,
        Location.of(tmp_path).__truediv__,  # As for a name in a label file.
        Reader,
        load_config,
        lambda place: load_config({"storage": place}),
        lambda place: pack_into(place, data, out),
    ):
        assert "AWS_SECRET_ACCESS_KEY" in refusal(call, place)


@pytest.mark.parametrize(
    "place", ["s3://bucket/logo@2x.png", "s3://bucket/a#b?/c", "sqlite:////me@corp/a#b/mlflow.db"]
)
def test_an_address_without_secrets_is_left_alone(place):
    assert redact(place) == place


@pytest.mark.parametrize(
    ("scheme", "module", "package"),
    [
        ("postgresql", "psycopg", "'psycopg[binary]'"),
        ("mysql+pymysql", "pymysql", "pymysql"),
        ("mysql", "MySQLdb", "mysqlclient"),
    ],
)
def test_a_missing_database_driver_is_named(monkeypatch, scheme, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    uri = f"{scheme}://me:hunter2@127.0.0.1/db"
    assert refusal(check_tracking_uri, uri).endswith(f"pip install {package}")


def test_a_mistyped_config_does_not_show_its_password(monkeypatch):
    uri = "http://me:hunter2@host.org"
    assert "unknown key" in refusal(load_config, {"tracking": {f"uri:{uri}": None}})
    assert "quotes" in refusal(load_config, None, ["tracking.uri=http://me:hun", "ter2@host"])
    assert "hunter2" not in repr(load_config({"tracking": {"uri": uri}}))
    monkeypatch.setenv("RAYTRAIN_OCR_DEFAULTS", "tracking.uri=http://me:hun'ter2@host")
    assert "No closing quotation" in refusal(load_config)


def test_a_signed_address_in_a_label_file_is_stored_without_its_secrets(tmp_path):
    (tmp_path / "labels.txt").write_text("https://me:hunter2@host/a.png?sig=hunter2\ta\n")
    pack_into(str(tmp_path / "labels.txt"), load_config().data, Location.of(tmp_path / "out"))
    (shard,) = (tmp_path / "out").glob("*.arrow")
    assert b"https://host/a.png" in shard.read_bytes()
    assert b"hunter2" not in shard.read_bytes()


def test_ray_is_not_told_the_password_on_the_command_line(monkeypatch):
    import ray

    from raytrain_ocr.orchestration.cluster.connection import Connection

    told, arguments = [], ["train", "tracking.uri=http://me:hun ter2@host"]
    monkeypatch.setattr(sys, "orig_argv", arguments)
    monkeypatch.setattr(ray._private.utils.psutil.Process, "cmdline", lambda _: arguments)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setattr(
        ray, "init", lambda **_: told.append(ray._private.utils.get_entrypoint_name())
    )
    with Connection() as connection:
        connection.start()
    assert told == ["train tracking.uri=http://host"]
