import os
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import settings
from playwright.sync_api import sync_playwright
from support import fitting, small_config, write_lines
from support.cluster import sane_and_wild
from support.labelling import pages  # noqa: F401
from support.pages import write  # noqa: F401
from support.s3 import s3  # noqa: F401

from raytrain_ocr.runs import run_ids

os.environ.pop("MLFLOW_TRACKING_URI", None)  # Tests must not write to a developer's own server.
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # The models are tiny, and threads that wait for a busy core cost minutes.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share Ray run in one process, and so do the other tests of each file."""
    for item in items:
        group = "ray" if "cluster" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
        if {"cluster", "chromium"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def lines(tmp_path_factory):
    """A label list of 40 small images whose labels have uneven lengths."""
    return write_lines(tmp_path_factory.mktemp("lines"), 40)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, lines):
    """A folder with a config and its finished run."""
    folder = tmp_path_factory.mktemp("trained")
    config = small_config(folder, lines)
    list(fitting(config))
    (folder / "config.yaml").write_text(yaml.safe_dump(config.public()))
    return folder


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("RAYTRAIN_OCR_TEST_DATA")
    if not folder:
        pytest.skip("RAYTRAIN_OCR_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def formula_labels(real_data):
    with tarfile.open(real_data / "formulas.tar.gz") as archive:
        rows = archive.extractfile("formulas/val.txt").read().decode().splitlines()
    return [row.split("\t")[1] for row in rows]


@pytest.fixture(scope="session")
def cluster():
    """One real Ray for all tests, since starting it costs more than most of them."""
    from raytrain_ocr.orchestration.cluster.connection import connected

    with connected():
        yield


@pytest.fixture(scope="module")
def chromium():
    """Returns a function that starts Chromium. Given a folder, it keeps a profile there.

    Playwright leaves an event loop running in this thread, so it ends with each module.
    """
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    # A smooth scroll would still be moving the page when a test's next key arrives.
    flags = [*offline, "--disable-quic", "--no-first-run", "--disable-smooth-scrolling"]
    options = {"executable_path": program, "args": flags}

    def start(profile=None):
        if profile:
            return playwright.chromium.launch_persistent_context(profile, **options)
        return playwright.chromium.launch(**options)

    with sync_playwright() as playwright:
        yield start


@pytest.fixture(scope="module")
def browser(chromium):
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """An empty tab in Chromium, which shares no storage with other tests."""
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture(scope="session")
def searched(cluster, tmp_path_factory, lines):
    """The storage and result of a real search of two one-worker trials, of which one diverges."""
    from raytrain_ocr import tune

    storage = tmp_path_factory.mktemp("searched")
    return storage, tune(sane_and_wild(storage, lines, workers=1))


@pytest.fixture(scope="session", autouse=True)
def _own_run_ids(tmp_path_factory):
    """Tests leave no notes in the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run_ids, "_THIS_MACHINE", str(tmp_path_factory.mktemp("home")))
        yield
