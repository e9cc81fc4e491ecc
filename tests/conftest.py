import os
import tarfile
from pathlib import Path

import pytest
from hypothesis import settings
from support import write_lines

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def lines(tmp_path_factory):
    """A label list of 40 small images whose labels have uneven lengths."""
    return write_lines(tmp_path_factory.mktemp("lines"), 40)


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
    from raytrain_ocr.orchestration.connection import connected

    with connected():
        yield
