"""Which MLflow a run's records go to."""

import pytest

from raytrain_ocr import load_config
from raytrain_ocr.config import with_values
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.tracking.destination import with_destination
from raytrain_ocr.runs.identity import Resumption, claim
from raytrain_ocr.runs.run_ids import register_run_id

SERVER, WITH_PASSWORD, OTHER = (
    "http://127.0.0.1:1",
    "http://me:secret@127.0.0.1:1",
    "http://127.0.0.1:2",
)


@pytest.mark.parametrize(
    ("went_to", "variable", "given", "goes_to"),
    [
        ("new", WITH_PASSWORD, {}, WITH_PASSWORD),
        ("new", SERVER, {"tracking.uri": None}, None),
        ("new", WITH_PASSWORD, {"tracking.uri": SERVER}, WITH_PASSWORD),
        ("new", "sqlite:///runs/mlflow.db", {}, None),
        (None, SERVER, {}, None),
        (None, SERVER, {"tracking.uri": SERVER}, SERVER),
        (SERVER, "", {}, SERVER),
        (SERVER, OTHER, {}, SERVER),
        (SERVER, "", {"tracking.uri": None}, None),
        (WITH_PASSWORD, WITH_PASSWORD, {}, WITH_PASSWORD),
    ],
)
def test_mlflows_variable_is_the_default_only_for_a_new_run(
    tmp_path, monkeypatch, went_to, variable, given, goes_to
):
    monkeypatch.chdir(tmp_path)
    run = Location.of("runs/run")
    if went_to != "new":
        claim(run, load_config(None, {"tracking.uri": went_to}), {}, Resumption(begun=False))
        register_run_id(tmp_path.name, run, run.parent, "key")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", variable)
    config = with_destination(with_values(load_config(None, given), {"seed": 1}), run)
    assert config.tracking.uri == goes_to
    claim(run, config, {}, Resumption(begun=False))
    assert not any(b"secret" in (run / name).read() for name in run.walk())


def test_a_strangers_run_cannot_choose_the_server(tmp_path):
    run = Location.of(tmp_path)
    claim(run, load_config(None, {"tracking.uri": SERVER}), {}, Resumption(begun=False))
    assert with_destination(load_config(), run).tracking.uri is None
