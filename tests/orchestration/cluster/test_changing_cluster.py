"""Nodes that leave and return. Real nodes join the shared Ray, and a fake clock tests the rules."""

import logging
import time
from types import SimpleNamespace

import pytest
import ray
import torch
from mlflow import MlflowClient
from ray._private.node import Node
from ray._private.parameter import RayParams
from support import fitting, folder_of, packed, small_config, weights_at

from raytrain_ocr import RunError, tune
from raytrain_ocr.config.schema import ClusterConfig
from raytrain_ocr.errors import NODE_LOST
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.cluster import growth, node_watch, workers
from raytrain_ocr.orchestration.cluster.job import Job
from raytrain_ocr.orchestration.cluster.node_watch import NodeWatch
from raytrain_ocr.orchestration.cluster.ray_internals import free_resources
from raytrain_ocr.orchestration.cluster.resources import Allocation
from raytrain_ocr.orchestration.search.trials import Trial, stored_trials
from raytrain_ocr.orchestration.search.tuner import TrialListener
from raytrain_ocr.orchestration.tracking.results import Outcome
from raytrain_ocr.runs.checkpoint import Progress
from raytrain_ocr.training.report import Report

FOUR = Allocation(4, cpus=2, gpus=1)


ONE_GPU = {"CPU": 2, "GPU": 1}


@pytest.fixture
def extra(cluster):
    """A second node, with one CPU more than the head."""
    head, nodes = ray.cluster_resources()["CPU"], []

    def join():
        address = ray.get_runtime_context().gcs_address
        options = RayParams(
            gcs_address=address, num_cpus=int(head) + 1, num_gpus=0, object_store_memory=10**8,
            dashboard_agent_listen_port=0, node_ip_address=ray.util.get_node_ip_address(),
        )  # fmt: skip
        nodes.append(Node(options, shutdown_at_exit=False, spawn_reaper=False))
        while not free_resources().get(nodes[-1].node_id, {}).get("CPU"):
            time.sleep(0.05)

    def leave():
        while nodes:
            raylet = nodes[-1].all_processes["raylet"][0].process
            raylet.terminate()  # It tells Ray, which would take 20 s to notice by itself.
            raylet.wait()
            nodes.pop().kill_all_processes(check_alive=False)

    yield SimpleNamespace(join=join, leave=leave, head_cpus=head)
    leave()


@pytest.fixture
def world(monkeypatch):
    """A clock, and the nodes by id. All of their resources are free unless `free` is set."""
    world = SimpleNamespace(now=0.0, nodes={}, free=None)

    def sleep(seconds):
        world.now += seconds

    def free():
        return world.nodes if world.free is None else world.free

    def live():
        return [{"NodeID": id_, "Resources": node} for id_, node in world.nodes.items()]

    for module in (growth, node_watch, workers):
        monkeypatch.setattr(
            module, "time", SimpleNamespace(monotonic=lambda: world.now, sleep=sleep)
        )
    for module in (growth, workers):
        monkeypatch.setattr(module, "free_resources", free)
    monkeypatch.setattr(node_watch, "live_nodes", live)
    monkeypatch.setattr(node_watch, "_answers", lambda node: node["NodeID"] != "silent")
    return world


def test_a_run_grows_without_losing_a_step(tmp_path, lines, extra, monkeypatch):
    monkeypatch.setattr(growth, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(growth, "GAIN_OVER_COST", 0)
    config = small_config(
        tmp_path, lines, optim={"name": "sgd", "lr": 0.01, "clip": None}, cluster__max_failures=0,
        train={"steps": 40, "validate_every": 40, "freeze_batch_norm": True},
    )  # fmt: skip

    class InLockStep(Job):
        def fit_here(self, device, should_stop):
            for report in super().fit_here(device, should_stop):
                yield report
                while not (tmp_path / f"seen-{report.step}").exists():
                    time.sleep(0.01)

    each_node_holds_one = Allocation(2, extra.head_cpus - 0.4, 0)
    reports = []
    for report in workers.fit_on_workers(
        InLockStep(config, packed(config), folder_of(config), each_node_holds_one)
    ):
        reports.append(report)
        if report.step == 4:
            extra.join()
        (tmp_path / f"seen-{report.step}").touch()

    assert sum("Growing from 1 to 2 workers" in note for r in reports for note in r.notes) == 1
    assert [r.settings["workers"] for r in reports if "workers" in r.settings] == ["1", "2"]
    assert [r.status for r in reports] == ["running"] * (len(reports) - 1) + ["finished"]
    assert [r.step for r in reports if "train/loss" in r.metrics] == list(range(4, 41, 4))
    unbroken = config.model_copy(update={"name": "unbroken"})
    list(fitting(unbroken))
    torch.testing.assert_close(weights_at(config, 40), weights_at(unbroken, 40), rtol=0, atol=1e-4)


def test_a_search_outlives_a_lost_node_and_ends_when_none_returns(tmp_path, lines, extra, caplog):
    config = small_config(
        tmp_path, lines, tune__trials=1, train={"steps": 10**6, "validate_every": 4},
        cluster={"cpus_per_worker": extra.head_cpus + 0.5, "max_failures": 1, "wait_minutes": 0.02},
    )  # fmt: skip
    starts = []

    def lose_the_node(name, report):
        if report.settings.get("workers"):
            starts.append(report.step)
        elif report.saved:
            extra.leave()

    def return_once(record):
        if "Waiting up to 0.02 min" in record.getMessage() and len(starts) == 1:
            extra.join()
        return True

    extra.join()
    caplog.set_level(logging.INFO, "raytrain_ocr")
    caplog.handler.addFilter(return_once)
    with pytest.raises(RunError, match=r"No node is left .* none has joined in 0\.02 min"):
        tune(config, lose_the_node)
    caplog.handler.removeFilter(return_once)

    assert starts[0] == 0 < starts[1]
    assert caplog.text.count(f"Restarting the worker: {NODE_LOST}") == 2  # Neither is a failure.
    (trial,) = stored_trials(Location.of(tmp_path / "run/search"))
    assert trial.outcome.status == "interrupted"
    runs = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db").search_runs(["1"])
    assert sorted(run.info.status for run in runs) == ["FAILED", "KILLED"]


def test_a_trial_that_was_lost_with_its_node_is_not_a_bad_one():
    reasons = NODE_LOST, f"Workers failed 4 time(s) in a row: {NODE_LOST}", "its process died"
    undecided = [Trial(0, {}, Outcome("failed", reason)).is_undecided for reason in reasons]
    assert undecided == [True, True, False]


def test_only_a_second_lost_node_at_one_checkpoint_counts_against_a_trial():
    running, tune_trial = {}, SimpleNamespace(config={"number": 0}, max_failures=3)
    nodes = SimpleNamespace(has_just_lost_a_node=lambda: True)
    listener, allowed = TrialListener(SimpleNamespace(running=running), nodes), []
    for step in (0, 0, 40, 40, 40, 80):
        running[0] = Trial(0, {}, Outcome("running", saved=Progress(step=step)))
        listener.on_trial_recover(0, [], tune_trial)
        allowed.append(tune_trial.max_failures)
    assert allowed == [4, 4, 5, 5, 5, 6]


def seconds_until_growth(run, world, steps=10**6, during=lambda second: None):
    """Trains one step a second on one worker, for at most 200 s."""
    run.begin(1)
    for second in range(200):
        during(second)
        run.update(Report(second, steps, {"train/loss": 1}))
        if run.is_due:
            return second
        world.now += 1
    return None


def test_growth_waits_longer_each_time_and_ignores_a_node_that_keeps_rebooting(world):
    run = growth.Growth(FOUR, lambda ids: None)
    world.nodes = {"a": ONE_GPU}
    assert [seconds_until_growth(run, world) for _ in range(3)] == [30, 60, 120]

    def reboot(second):
        world.nodes = {f"boot {second // 25}": ONE_GPU}

    assert seconds_until_growth(growth.Growth(FOUR, lambda ids: None), world, during=reboot) is None


@pytest.mark.parametrize(
    ("free", "steps", "expected"),
    [
        ({"a": ONE_GPU, "b": ONE_GPU}, 10**6, 3),
        ({"a": {"CPU": 64, "GPU": 8}}, 10**6, 4),  # It never exceeds what it began with.
        ({"a": {"CPU": 2}, "b": {"CPU": 1, "GPU": 1}}, 10**6, 1),  # Others hold the rest.
        ({"a": ONE_GPU}, 140, 1),  # A restart costs 30 s, and would save 55 s.
        ({"a": ONE_GPU}, 160, 2),
    ],
)
def test_growth_takes_only_what_is_free_allowed_and_worth_a_restart(world, free, steps, expected):
    run, world.free = growth.Growth(FOUR, lambda ids: None), free
    seconds_until_growth(run, world, steps)
    assert run.workers == expected


def test_a_node_that_fails_its_check_is_named_and_not_used(world):
    run, world.free = growth.Growth(FOUR, lambda ids: f"Node {min(ids)} is broken."), {"a": ONE_GPU}
    run.begin(1)
    notes = []
    for world.now in range(100):
        notes += run.update(Report(world.now, 10**6, {"train/loss": 1}))
    assert (notes, run.workers) == (["Staying at 1 worker(s). Node a is broken."] * 2, 1)


def test_a_restart_waits_neither_for_a_silent_node_nor_for_other_jobs(world):
    world.nodes = dict.fromkeys(["a", "b", "c", "silent"], ONE_GPU)
    assert (workers._free_workers(FOUR, bool), world.now) == (3, 0)
    world.free = dict.fromkeys(["a", "b"], ONE_GPU)
    assert workers._free_workers(FOUR, bool) == 2
    world.free = {}
    assert workers._free_workers(FOUR, bool) == 1


@pytest.mark.parametrize(
    ("cluster_keys", "nodes", "limited", "minutes"),
    [
        ({}, {"head": {"CPU": 8}}, True, 10),
        ({}, {"busy": ONE_GPU}, True, None),
        ({}, {}, False, None),
        ({"autoscale": True}, {}, True, None),
        ({"autoscale": True, "wait_minutes": 45}, {"too few": ONE_GPU}, True, 45),
    ],
)
def test_when_the_wait_for_nodes_ends(world, cluster_keys, nodes, limited, minutes):
    watch, ended = NodeWatch(FOUR, ClusterConfig(**cluster_keys), limited), None
    world.nodes, world.free = nodes, {}
    for minute in range(120):
        world.now = 60.1 * minute
        watch.poll()
        ended = ended or (minute if watch.has_given_up else None)
    assert ended == minutes


def test_only_a_recent_or_silent_loss_explains_a_dead_worker(world):
    watch = NodeWatch(FOUR, ClusterConfig())

    def blames_a_node(second, *ids):
        world.now, world.nodes = second, dict.fromkeys(ids, ONE_GPU)
        return watch.has_just_lost_a_node()

    assert not blames_a_node(0, "a", "b")
    assert blames_a_node(10, "a")
    assert not blames_a_node(100, "a")
    assert blames_a_node(200, "a", "silent")
