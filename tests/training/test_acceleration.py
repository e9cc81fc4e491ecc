"""When the fast paths are turned on, and where the time is said to go."""

import pickle
import threading
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from support import (
    CPU,
    SMALL_SVTR,
    STORED,
    fitting,
    packed,
    random_images,
    set_up_here,
    small_config,
)

from raytrain_ocr.config import with_values
from raytrain_ocr.config.augmentation import STRENGTHS
from raytrain_ocr.data.loading import augment
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.decoding.ctc import n_best
from raytrain_ocr.runs.checkpoint import Checkpoint
from raytrain_ocr.runtime import timing
from raytrain_ocr.training import hardware, prepared_data, saver, step, trainer, validation
from raytrain_ocr.training.acceleration import compiling, warm_up
from raytrain_ocr.training.plan import WorkerCache, make_plan


@pytest.fixture
def compiled_at(tmp_path, lines, monkeypatch):
    """The step after which a run says that it is compiled, on a device where that gains."""
    monkeypatch.setitem(compiling.GAINS, "cpu", 0.25)
    monkeypatch.setattr(compiling.Repeated, "compile", lambda module: None)

    def run(name, options=None, **changes):
        config = small_config(tmp_path, lines, name=name, train__log_every=1, **changes)
        reports = fitting(config, **options or {})
        return next((r.step for r in reports if r.settings.get("compiled") == "True"), None)

    return run


def test_auto_compiles_for_a_long_search_and_never_for_a_short_run(compiled_at):
    worker = {"cache": WorkerCache()}
    assert compiled_at("short") is None
    assert compiled_at("last trial", {"later_trials": 0}) is None
    assert compiled_at("first of many trials", worker | {"later_trials": 1e9}) == 2
    assert compiled_at("short, after that") is None
    assert compiled_at("the next trial in that process", worker) == 2
    assert compiled_at("another model there", worker, model__out_dim=24) is None
    assert compiled_at("asked for", model__out_dim=24, train__compile=True) == 2
    assert compiled_at("refused", worker, train__compile=False) is None


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ([9, 8, 7, 6, 2, 1], (True, ("LocalAttention", "Attention"), True)),
        ([9, 8, 7, 7.5, 2, 3], (True, ("LocalAttention",), False)),
        ([9, 8, 8.5, 7, 2, 1], (True, ("Attention",), True)),
        ([9, 10], (False, (), False)),
    ],
)
def test_on_a_gpu_each_path_stays_off_unless_it_is_faster(
    tmp_path, lines, monkeypatch, seconds, expected
):
    """The times are of the plain model, the compiled one, each kernel, and both augmentations."""
    pytest.importorskip("triton")
    monkeypatch.setattr(compiling, "_is_timed", lambda device: True)
    monkeypatch.setattr(compiling, "seconds_per_call", lambda *_: seconds.pop(0))
    monkeypatch.setattr(compiling.Repeated, "compile", lambda module: None)
    monkeypatch.setattr(augment, "_compiled", lambda: augment._apply)
    monkeypatch.setattr(compiling.Attention, "_by_kernel", lambda mixer, x, _: plain_mix(mixer, x))
    model = SMALL_SVTR | {"dims": [16, 32], "mixers": ["local", "global"]}
    setup = set_up_here(small_config(tmp_path, lines, model, train__precision="bf16"))
    choice = compiling.compile_step(setup.plain_step, setup.loader.batch(0).parts[0], {}, False)
    assert (choice[:3], bool(choice.why_not), seconds) == (expected, not choice.blocks, [])
    using = [type(m).__name__ for m in setup.model.modules() if getattr(m, "use_kernel", False)]
    assert (tuple(using), setup.plain_step.compiles_augmentation) == expected[1:]


def test_the_warm_up_compiles_the_search_that_validation_will_run(tmp_path, lines, monkeypatch):
    from raytrain_ocr.decoding.prefix_search import search

    config, calls = small_config(tmp_path, lines), []
    data = make_plan(config, packed(config)).data
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(warm_up, "kernel_error", lambda *_: "no GPU")
    monkeypatch.setattr(warm_up, "n_best", lambda *given: calls.append(n_best(*given)))
    assert warm_up.warm_up(CPU, torch.float32, data.language).result() == "no GPU"
    for thread in threading.enumerate():
        if thread.name.startswith("warm-up"):
            thread.join()
    compiled = list(search.signatures)
    n_best(torch.rand(2, 9, 6).softmax(2), 8, data.language, 0.35)
    assert (len(calls), search.signatures) == (1, compiled)


def plain_mix(mixer, x):
    with mock.patch.object(mixer, "use_kernel", False):
        return mixer(x)


def test_compiled_augmentation_gives_the_plain_images():
    images, strength = random_images(6, (16, 44), channels=3), STRENGTHS["document"]
    draws = torch.rand(6, augment.DRAWS, generator=torch.Generator().manual_seed(0))
    plain, compiled = (augment.augment(images, draws, strength, way)[0] for way in (False, True))
    assert (compiled - plain).norm() < 1e-3 * plain.norm()


@pytest.mark.parametrize(
    ("began_with", "resumed_with", "given", "expected"),
    [
        (False, True, "auto", ["fp32", "fp32"]),
        (True, True, "auto", ["bf16", "bf16"]),
        (True, False, "auto", ["bf16", "fp32"]),  # There, bf16 would be many times slower.
        (False, True, "bf16", ["fp32", "bf16"]),
    ],
)
def test_auto_takes_a_cpus_bf16_and_a_resumed_run_keeps_its_precision(
    tmp_path, lines, monkeypatch, began_with, resumed_with, given, expected
):
    found = []
    for has_bf16, precision, steps in [(began_with, "auto", 2), (resumed_with, given, 4)]:
        monkeypatch.setattr(hardware, "cpu_has_bf16", lambda has_bf16=has_bf16: has_bf16)
        opening, *_ = fitting(
            small_config(tmp_path, lines, train__precision=precision, train__steps=steps)
        )
        found.append(opening.settings["precision"])
    assert found == expected


def test_a_cpu_run_of_an_earlier_release_resumes_in_fp32(monkeypatch):
    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: True)
    stored = Checkpoint.find(STORED / "v1/runs/svtr").config.train.precision
    assert hardware.resolve_precision("auto", CPU, so_far=stored) == "fp32"


def test_compiling_pays_once_its_gain_exceeds_its_cost(tmp_path, lines, monkeypatch):
    model = set_up_here(small_config(tmp_path, lines)).plain_step.model
    assert not compiling.can_gain(model)
    monkeypatch.setitem(compiling.GAINS, "cpu", 0.25)
    # Two kinds of block at two shapes, at 10 s each.
    assert (compiling.pays(model, 159), compiling.pays(model, 161)) == (False, True)


def test_reports_account_for_each_second_in_its_phase(tmp_path, lines, monkeypatch):
    now = [0.0]

    def taking(seconds, target, name):
        plain = getattr(target, name)

        def slow(*arguments, **options):
            now[0] += seconds
            return plain(*arguments, **options)

        monkeypatch.setattr(target, name, slow)

    monkeypatch.setattr(timing, "time", type("", (), {"perf_counter": lambda: now[0]}))
    monkeypatch.setattr(compiling.Repeated, "compile", lambda module: None)
    taking(1, step.Step, "compute")
    taking(100, validation.Validator, "validate")
    taking(10_000, saver.Saver, "save")
    taking(1e6, compiling, "compile_step")
    config = small_config(tmp_path, lines, train__compile=True, model__image__sizes=[[16, 64]])
    config = with_values(config, {"train.batch_size": 40})
    reports = list(fitting(config))
    totals = {p: sum(report.seconds.get(p, 0) for report in reports) for p in timing.PHASES[1:-1]}
    # The first compiled step counts as compiling.
    assert totals == {"compiling": 1e6 + 1, "steps": 7, "validation": 200, "saving": 20_000}


@pytest.mark.parametrize(
    ("reported", "expected"),
    [
        ({"steps": 6, "saving": 2}, {"start_up": 5, "steps": 6, "saving": 2}),  # With a restart.
        ({"steps": 15, "saving": 5}, {"start_up": 3, "steps": 7.5, "saving": 2.5}),  # Two at once.
    ],
)
def test_a_breakdown_adds_up_to_the_wall_time(monkeypatch, reported, expected):
    ticks = iter([100, 103, 113, 114])
    monkeypatch.setattr(timing, "time", type("", (), {"monotonic": lambda: next(ticks)}))
    clock = timing.CommandClock()
    clock.add({"start_up": 1})
    clock.add(reported)
    assert clock.breakdown() == expected | {"compiling": 0, "validation": 0, "exit": 1}


def test_a_worker_does_not_examine_the_data_again(tmp_path, lines, monkeypatch):
    config = small_config(tmp_path, lines)
    sent = pickle.dumps(WorkerCache(make_plan(config, packed(config)).data))  # As to a worker.
    monkeypatch.setattr(prepared_data, "audit", lambda *_: pytest.fail("audited"))
    *_, last = fitting(config, cache=pickle.loads(sent))
    assert last.status == "finished"
    wider = with_values(config, {"name": "wider", "model.image.widen": 2})
    with pytest.raises(pytest.fail.Exception, match="audited"):
        next(fitting(wider, cache=pickle.loads(sent)))


def one_of_two_unlike_ranks(rank, config, store):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    trainer.resolve_precision = lambda *_: ["bf16", "fp16"][rank]
    made = set_up_here(config)
    for number in range(3):
        made.fast_step(made.loader.batch(number), number, 0.01)
    assert made.settings["precision"] == "fp16"
    weights = made.dist.all_gather([p.detach() for p in made.plain_step.model.parameters()])
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    torch.distributed.destroy_process_group()  # Otherwise gloo's threads may abort at exit.


def test_ranks_on_mixed_gpus_agree_on_a_precision(tmp_path, lines):
    config = small_config(tmp_path, lines, optim__name="sgd")
    packed(config)
    torch.multiprocessing.spawn(one_of_two_unlike_ranks, (config, tmp_path / "store"), nprocs=2)


def test_a_plan_opens_the_data_once(tmp_path, lines, monkeypatch):
    config = small_config(tmp_path, lines)
    packs, calls, plain = packed(config), [], PackedData.open
    monkeypatch.setattr(PackedData, "open", lambda self: calls.append(1) or plain(self))
    plan = make_plan(config, packs)
    assert len(calls) == 1
    assert pickle.loads(pickle.dumps(plan.data)).opened is None
