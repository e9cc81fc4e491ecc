"""Fetching pretrained models, from a stand-in for the Hugging Face hub."""

import shutil
import time
from contextlib import contextmanager
from itertools import repeat
from unittest.mock import Mock

import pytest
from huggingface_hub import constants
from support import draw
from support.published import published, total
from support.tiny_pretrained import (
    CHARACTERS,
    change_json,
    stand_in_hub,
    write_ppocr,
    write_texteller,
    write_trocr,
)

from raytrain_ocr import InputError, Reader
from raytrain_ocr.files import hub
from raytrain_ocr.models.ppocr.family import PUBLISHED
from raytrain_ocr.models.transformers.family import TEXTELLER
from raytrain_ocr.networks.opening import find_repository, open_model

BUSY = (503, {})

NAMED = {str(repository): repository for repository in PUBLISHED}


@pytest.fixture
def serving(tmp_path, monkeypatch):
    """Works like `stand_in_hub`, and points the hub's client at it, with an empty cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.utils._http.time", Mock(wraps=time, sleep=Mock()))

    @contextmanager
    def serve(*arguments):
        with stand_in_hub(*arguments) as (endpoint, asked):
            template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr(constants, "ENDPOINT", endpoint)
            monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
            yield asked

    return serve


def test_a_named_model_is_fetched_once_at_its_pinned_revision(tmp_path, serving):
    source, repository = published("v6-tiny"), NAMED["ppocrv6-tiny"]
    (files := tmp_path / "hub").mkdir()
    shutil.copy(source, files / "inference.onnx")
    shutil.copy(source.with_name("inference.yml"), files)
    with serving({repository.name: files}) as asked:
        assert Reader("ppocrv6-tiny").read([total()])[0].text == "Total 42"
    assert {path.split("/")[4] for path in asked if "/resolve/" in path} == {repository.revision}
    assert Reader("ppocrv6-tiny").read([total()])[0].text == "Total 42"  # The hub is gone.


@pytest.mark.parametrize("name", NAMED)
def test_every_named_model_is_pinned_and_another_checksum_is_refused(tmp_path, serving, name):
    files = {NAMED[name].name: write_ppocr(tmp_path / "hub").parent}
    with serving(files) as asked, pytest.raises(InputError, match="its SHA-256 differs"):
        open_model(name)
    assert {len(path.split("/")[4]) for path in asked if "/resolve/" in path} == {40}


def test_without_a_network_the_message_says_what_to_put_where(tmp_path, serving):
    with serving({}):
        pass
    with pytest.raises(InputError) as raised:
        open_model("ppocrv6-small")
    assert f"/resolve/{NAMED['ppocrv6-small'].revision}/inference.onnx" in str(raised.value)
    assert str(tmp_path / "ppocrv6-small") in str(raised.value)

    write_ppocr(tmp_path / "ppocrv6-small")
    assert open_model("ppocrv6-small").vocab.tokens == (*CHARACTERS, " ")


@pytest.mark.slow
def test_texteller_is_known_by_its_name_and_its_address(tmp_path, serving, monkeypatch):
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It remembers its first endpoint.
    files = write_texteller(tmp_path / "hub", ["x"])
    change_json(files / "config.json", _name_or_path="")
    with serving({TEXTELLER.name: files}) as asked:
        assert open_model("texteller").vocab.tokenizer == "latex"
        assert {path.split("/")[4] for path in asked if "/resolve/" in path} == {TEXTELLER.revision}
        assert open_model("hf://OleehyO/TexTeller").config.model.name == "texteller"


@pytest.mark.parametrize("write", [write_ppocr, pytest.param(write_trocr, marks=pytest.mark.slow)])
def test_any_repository_opens_and_then_needs_no_network(tmp_path, serving, write, monkeypatch):
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It remembers its first endpoint.
    write(tmp_path / "hub")
    with serving({"some/one": tmp_path / "hub"}):
        first = Reader("hf://some/one")
    assert first.engine.name == "hf://some/one"
    assert Reader("hf://some/one").read([draw("abc")]) == first.read([draw("abc")])


@pytest.mark.parametrize("failure", [BUSY, (429, {})])
def test_a_busy_hub_is_asked_again(tmp_path, serving, failure):
    with serving({"some/one": write_ppocr(tmp_path / "hub").parent}, [failure] * 3):
        assert open_model("hf://some/one").vocab.tokens == (*CHARACTERS, " ")


@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (401, {}, "does not exist on the hub, or is private.*HF_TOKEN"),
        (404, {"X-Error-Code": "RepoNotFound"}, "does not exist on the hub, or is private"),
        (401, {"X-Error-Code": "GatedRepo"}, r"is gated\. Accept its terms at http\S+/some/one,"),
        (403, {"X-Error-Code": "GatedRepo"}, "is gated"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "your token"),
        (404, {"X-Error-Code": "RevisionNotFound"}, "some/one has no revision v2"),
        (404, {"X-Error-Code": "EntryNotFound"}, "is not a PP-OCR recogniser .*, nor a"),
        (*BUSY, "it answers with status 503"),
    ],
)
def test_the_hubs_refusal_is_named(serving, status, headers, message):
    with serving({}, repeat((status, headers))), pytest.raises(InputError, match=message):
        open_model("hf://some/one@v2")


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        ("PP-OCRv6_small", NAMED["ppocrv6-small"]),
        ("hf://a/b.c@v1.2", hub.Repository("a/b.c", "v1.2")),
        ("https://huggingface.co/a/b/", hub.Repository("a/b")),
        ("TexTeller", TEXTELLER),
        ("runs/ppocr", None),
        ("trocr-run", None),
    ],
)
def test_a_repository_may_be_written_in_several_ways(place, expected):
    assert find_repository(place) == expected
