"""When the fast paths are turned on, and where the time is said to go."""

import pickle
import threading
from contextlib import nullcontext
from functools import partialmethod
from unittest import mock

import pytest
import torch
from support import (
    CPU,
    FAMILIES,
    SMALL_SVTR,
    STORED,
    fitting,
    packed,
    random_images,
    set_up_here,
    small_config,
)
from support.networks import build

from raytrain_ocr import InputError, load_config
from raytrain_ocr.config import with_values
from raytrain_ocr.config.augmentation import STRENGTHS
from raytrain_ocr.data.loading import augment
from raytrain_ocr.data.loading.batch import Labels
from raytrain_ocr.data.loading.loader import MicroBatch
from raytrain_ocr.data.splits import PackedData
from raytrain_ocr.decoding.ctc import n_best
from raytrain_ocr.networks.layers import Repeated
from raytrain_ocr.runs.checkpoint import Checkpoint
from raytrain_ocr.runtime import timing
from raytrain_ocr.training import hardware, prepared_data, saver, step, trainer, validation
from raytrain_ocr.training.acceleration import compiling, memory, warm_up
from raytrain_ocr.training.distributed import DistributedContext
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_the_micro_batch_shrinks_to_fit_and_a_resume_keeps_it(tmp_path, lines, monkeypatch):
    config = small_config(tmp_path, lines)
    with monkeypatch.context() as patch:
        patch.setattr(memory, "CPU_ACTIVATION_BYTES", 200_000)
        opening, *reports = fitting(config)
    assert 1 < int(opening.settings["micro_batch_size"]) < 10
    roomy = list(fitting(with_values(config, {"name": "roomy"})))
    assert reports[0].metrics["train/samples"] == roomy[1].metrics["train/samples"]
    assert next(fitting(with_values(config, {"train.steps": 9}))).settings == opening.settings


def test_a_micro_batch_that_runs_out_of_memory_is_halved():
    def forward(samples, room=20):
        if samples > room:
            raise torch.OutOfMemoryError
        return torch.ones((), requires_grad=True)

    assert memory.shrink_to_fit(forward, 100) == 12
    with pytest.raises(InputError, match="Not even one sample"):
        memory.shrink_to_fit(lambda samples: forward(samples, room=0), 100)


@pytest.mark.parametrize("model", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.slow
def test_compiled_blocks_train_like_plain_ones(tmp_path, lines, model):
    def run(compiled):
        one_shape = {"model__image__sizes": [[16, 64]], "train__batch_size": 40}
        config = small_config(tmp_path, lines, model, name=f"{compiled}", **one_shape)
        opening, first, last = fitting(with_values(config, {"train.compile": compiled}))
        assert opening.settings["compiled"] == "False"  # The first step does not wait for it.
        assert (opening.settings | first.settings)["compiled"] == str(compiled), first.notes
        return last.metrics["val/loss"]

    assert run(True) == pytest.approx(run(False), rel=1e-3)


@pytest.mark.parametrize(
    ("broken", "message"), [(lambda *_: 1 / 0, "compiling failed"), (lambda m, x, y: -y, "differs")]
)
def test_a_faulty_compiler_gives_way_to_the_plain_step(
    tmp_path, lines, monkeypatch, broken, message
):
    monkeypatch.setattr(compiling.Repeated, "compile", lambda m: m.register_forward_hook(broken))
    opening, first, last = fitting(small_config(tmp_path, lines, train__compile=True))
    assert message in first.notes[0]
    assert ((opening.settings | first.settings)["compiled"], last.status) == ("False", "finished")


@pytest.mark.slow
def test_a_second_model_of_one_config_is_neither_proven_nor_compiled_again(monkeypatch):
    graphs, proofs, prove, choices = [], [], compiling._choose, {}

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(Repeated, "compile", partialmethod(Repeated.compile, backend=backend))
    monkeypatch.setattr(compiling, "_choose", lambda *given: proofs.append(1) or prove(*given))
    shape = {"dims": [8, 8, 8], "depths": [1, 1, 1], "heads": [1, 1, 1], "mixers": ["local"] * 3}
    config = {"name": "svtr-tiny", **shape, "image": {"sizes": [[16, 160]], "channels": 1}}
    sample = MicroBatch(
        random_images(2, (16, 160)), Labels.of([[1], [2]], [True] * 2), torch.zeros(2)
    )
    for _ in range(2):
        model = build(config)
        made = step.Step(model, load_config(), "fp32", DistributedContext(model.device))
        assert compiling.compile_step(made, sample, choices, graphed=False).blocks
        model(sample.images, sample.labels).total.backward()
        assert (len(graphs), len(proofs)) == (3, 1)  # A whole graph for each block.


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of PyTorch")
def test_the_private_function_that_cuda_graphs_need_still_exists():
    assert callable(torch._C._cuda_clearCublasWorkspaces)
