"""The files in cluster/. `make drill` launches gpu.yaml for real."""

import json
import os
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import ray.autoscaler
import yaml
from support import ROOT

from raytrain_ocr import load_config


def cluster_file(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


@pytest.mark.parametrize("name", ["gpu.yaml", "aws.yaml"])
def test_a_launcher_config_fits_rays_schema_and_is_closed_to_the_world(name):
    config = cluster_file(name)
    schema = Path(ray.autoscaler.__file__).with_name("ray-schema.json")
    jsonschema.validate(config, json.loads(schema.read_text()))
    assert config["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert all((ROOT / local).exists() for local in config["file_mounts"].values())


def test_a_worker_node_installs_the_versions_of_the_head(tmp_path):
    python = tmp_path / ".raytrain_ocr/venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\n[ "$3" = list ] && echo torch==2.14.1+cpu || echo "$@"\n')
    python.chmod(0o755)

    def pip_arguments(**variables):
        variables |= {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
        script = ["bash", ROOT / "cluster/setup.sh"]
        return subprocess.check_output(script, env=variables, text=True).split()

    assert "--constraint" not in pip_arguments() + pip_arguments()  # `ray up` can still update it.
    *_, option, versions = pip_arguments(RAY_HEAD_IP="127.0.0.1")
    assert (option, Path(versions).read_text()) == ("--constraint", "torch==2.14.1\n")
    for name in ("gpu.yaml", "aws.yaml"):
        assert cluster_file(name)["cluster_synced_files"] == [versions.replace(str(tmp_path), "~")]


def test_the_aws_config_has_what_the_schema_does_not_check():
    config = cluster_file("aws.yaml")
    assert config["provider"]["region"]
    assert config["head_node_type"] in config["available_node_types"]
    # Without a group, Ray opens SSH to the world.
    assert all(
        n["node_config"]["SecurityGroupIds"] for n in config["available_node_types"].values()
    )


@pytest.mark.parametrize("name", ["gpu.yaml", "aws.yaml"])
def test_the_defaults_that_a_launcher_config_sets_are_valid(name):
    config = cluster_file(name)
    _, script, *defaults = shlex.split(config["setup_commands"][-1])
    assert script in config["file_mounts"]
    assert load_config(None, defaults).cluster.autoscale == ("available_node_types" in config)


def test_the_rayjob_runs_a_script_of_its_image_and_stores_on_every_pods_volume():
    job = cluster_file("rayjob.yaml")["spec"]
    _, script, *overrides = shlex.split(job["entrypoint"])
    dockerfile = (ROOT / "cluster/Dockerfile").read_text()
    copied = {to: ROOT / of for of, to in re.findall(r"^COPY (\S+) (\S+)$", dockerfile, re.M)}
    assert (copied[os.path.dirname(script)] / os.path.basename(script)).exists()

    config, cluster = load_config(None, overrides), job["rayClusterSpec"]
    assert config.cluster.autoscale == cluster["enableInTreeAutoscaling"]
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        (container,) = pod["containers"]
        (mount,) = container["volumeMounts"]
        assert container["image"].endswith(f":{version}")
        assert Path(config.storage).is_relative_to(mount["mountPath"])
        assert mount["name"] in [v["name"] for v in pod["volumes"] if "persistentVolumeClaim" in v]


def test_the_rayjobs_pods_fit_kubernetes_schema():
    cluster = cluster_file("rayjob.yaml")["spec"]["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}} | group["template"]
        kubernetes_validate.validate(pod, "1.33", strict=True)
