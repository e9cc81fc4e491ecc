"""When the fast paths are turned on, and where the time is said to go."""

import pickle

import pytest
import torch
from support import fitting, packed, set_up_here, small_config

from raytrain_ocr import timing
from raytrain_ocr.config import with_values
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.training import prepared_data, saver, step, trainer, validation
from raytrain_ocr.training.acceleration import compiling
from raytrain_ocr.training.plan import WorkerCache, make_plan


@pytest.fixture
def compiled_at(tmp_path, lines, monkeypatch):
    """The step after which a run says that it is compiled, on a device where that gains."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setitem(compiling.GAINS, "cpu", 0.25)
    monkeypatch.setattr(compiling.Repeated, "compile", lambda module: None)

    def run(name, options=None, **changes):
        config = small_config(tmp_path, lines, name=name, train__log_every=1, **changes)
        reports = fitting(config, **options or {})
        return next((r.step for r in reports if r.settings.get("compiled") == "True"), None)

    return run


def test_auto_compiles_for_a_long_search_or_a_warm_cache_and_never_first(compiled_at):
    assert compiled_at("short") is None
    assert compiled_at("last trial", {"later_trials": 0}) is None
    assert compiled_at("first of many trials", {"later_trials": 1e9}) == 2
    assert compiled_at("short, but cached") == 2
    assert compiled_at("another model", model__out_dim=24) is None
    assert compiled_at("asked for", model__out_dim=24, train__compile=True) == 2
    assert compiled_at("refused", train__compile=False) is None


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
    taking(1e6, compiling, "compile_blocks")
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
