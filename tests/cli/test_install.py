"""The wheel, and `init` from it."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml
from support import ROOT


def files_in(folder, *names):
    found = (file for name in names for file in (folder / name).rglob("*") if file.is_file())
    return {file.relative_to(folder) for file in found if "__pycache__" not in file.parts}


@pytest.mark.slow
def test_the_wheel_holds_everything_and_its_init_overwrites_nothing(tmp_path):
    source, prefix, project = (tmp_path / name for name in ("source", "prefix", "my project"))
    for name in ("raytrain_ocr", "experiments", "cluster"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
    pip += ["--no-build-isolation", "--no-compile", "--ignore-installed", "--prefix", prefix]
    subprocess.run([*pip, source], check=True)
    (installed,) = prefix.glob("**/*-packages")
    assert files_in(installed, "raytrain_ocr") == files_in(ROOT, "raytrain_ocr")

    mine = project / "experiments/quickstart.yaml"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    printed = subprocess.check_output(
        [sys.executable, "-m", "raytrain_ocr", "init"],
        cwd=project, env=os.environ | {"PYTHONPATH": str(installed)}, text=True,
    )  # fmt: skip
    assert "Kept  experiments/quickstart.yaml" in printed
    assert mine.read_text() == "mine"
    assert files_in(project, ".") == files_in(ROOT, "experiments", "cluster")
    for name in ("gpu.yaml", "aws.yaml"):
        mounts = yaml.safe_load((project / "cluster" / name).read_text())["file_mounts"]
        assert all((project / local).exists() for local in mounts.values())
        assert mounts["~/.raytrain_ocr/project/raytrain_ocr"] == str(installed / "raytrain_ocr")


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "raytrain_ocr", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "mlflow", "numpy", "pyarrow", "pydantic"}
