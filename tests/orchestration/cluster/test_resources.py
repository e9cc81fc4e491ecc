"""How the cluster is divided among workers and trials."""

import pytest

from raytrain_ocr import InputError, load_config
from raytrain_ocr.config.schema import ClusterConfig
from raytrain_ocr.orchestration.cluster.resources import (
    Allocation,
    allocate,
    allocate_run,
    can_share_gpu,
)

LAPTOP = [{"CPU": 8}]


GPUS = [{"CPU": 4}, {"CPU": 24, "GPU": 4}, {"CPU": 24, "GPU": 4}]


@pytest.mark.parametrize(
    ("cluster", "nodes", "trials", "expected"),
    [
        ({}, LAPTOP, None, Allocation(1, 8, 0)),
        ({"workers": 3}, LAPTOP, None, Allocation(3, 2, 0)),
        ({}, LAPTOP, 4, Allocation(1, 2, 0, concurrency=4)),
        ({"workers": 2}, [{"CPU": 2}], 16, Allocation(2, 1, 0, concurrency=1)),
        ({}, [{"CPU": 8, "memory": 7e9}], 16, Allocation(1, 4, 0, concurrency=2)),
        ({}, GPUS, None, Allocation(8, 6, 1)),
        ({"workers": 2}, GPUS, 16, Allocation(2, 6, 1, concurrency=4)),
        ({"gpus_per_worker": 0.4}, GPUS, 99, Allocation(1, 3, 0.4, concurrency=16)),
        ({"workers": 4, "device": "gpu", "autoscale": True}, LAPTOP, None, Allocation(4, 0, 1)),
    ],
)
def test_the_cluster_is_shared_out(cluster, nodes, trials, expected):
    assert allocate(ClusterConfig(**cluster), nodes, trials) == expected


@pytest.mark.parametrize(
    ("cluster", "nodes", "trials", "concurrency", "expected"),
    [
        ({}, [{"CPU": 16, "GPU": 1}], 16, "auto", Allocation(1, 4, 0.25, concurrency=4)),
        ({}, [{"CPU": 16, "GPU": 1}], 3, "auto", Allocation(1, 5, 0.33, concurrency=3)),
        ({}, [{"CPU": 16, "GPU": 1}], 16, 1, Allocation(1, 8, 1)),
        ({}, [{"CPU": 2, "GPU": 1}], 16, "auto", Allocation(1, 1, 0.5, concurrency=2)),
        (
            {},
            [{"CPU": 8, "GPU": 1, "memory": 7e9}],
            16,
            "auto",
            Allocation(1, 4, 0.5, concurrency=2),
        ),
        ({}, GPUS, 8, "auto", Allocation(1, 6, 1, concurrency=8)),
        ({}, GPUS, None, "auto", Allocation(8, 6, 1)),
        ({"workers": 2}, GPUS, 16, "auto", Allocation(2, 6, 1, concurrency=4)),
    ],
)
def test_small_trials_share_a_card(cluster, nodes, trials, concurrency, expected):
    config = ClusterConfig(gpus_per_worker="auto", **cluster)
    assert allocate(config, nodes, trials, concurrency, small=True) == expected
    assert allocate(config, nodes, trials, concurrency).gpus == 1


@pytest.mark.parametrize(
    ("changes", "workers"),
    [
        (["train.batch_size=8"], 1),
        (["train.batch_size=256"], 4),
        (["train.batch_size=4096"], 8),
        (["train.batch_size=8", "cluster.workers=8"], 8),
    ],
)
def test_a_run_takes_only_the_gpus_that_its_batch_keeps_busy(changes, workers):
    assert allocate_run(load_config({}, changes), GPUS).workers == workers


def test_a_trial_is_small_only_if_its_size_is_known():
    assert can_share_gpu(load_config(), 5_000_000)
    assert not can_share_gpu(load_config(), 20_000_000)
    for change in ("train.micro_batch_size=256", "tune.space.model.name={choice: [svtr-large]}"):
        assert not can_share_gpu(load_config({}, [change]), 5_000_000)


def test_a_gpu_that_is_not_there_is_refused_with_the_numbers():
    with pytest.raises(InputError, match="has 8 CPUs and 0 GPUs"):
        allocate(ClusterConfig(device="gpu"), LAPTOP)
