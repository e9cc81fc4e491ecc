"""What must hold for each family in `models/`, and for the two that the manual adds."""

import shutil
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from support import fitting, folder_of, set_up_here, write_lines
from support.families import config_maker, example_folder, example_plugin, first_presets
from support.tape import Tape, assert_same, train

from raytrain_ocr import InputError, Reader
from raytrain_ocr.config import with_values
from raytrain_ocr.exporting.export import export
from raytrain_ocr.networks.layers import DropPath
from raytrain_ocr.networks.plugin_faults import try_out
from raytrain_ocr.networks.recognizer import Recognizer
from raytrain_ocr.runs.checkpoint import Checkpoint, step_folder

# A reader who has added one of them to `models/` has it tested there.
EXAMPLES = {"slots": example_plugin, "strips": example_folder}
EXAMPLES = {name: add for name, add in EXAMPLES.items() if name not in first_presets()}
FAMILIES = sorted([*first_presets(), *EXAMPLES])


@pytest.fixture(scope="module", params=FAMILIES)
def configure(request, tmp_path_factory):
    scratch = tmp_path_factory.mktemp(request.param)
    with EXAMPLES.get(request.param, nullcontext)(scratch):
        yield config_maker(request.param, scratch)


@pytest.fixture(scope="module")
def few_lines(tmp_path_factory):
    """They are nearly of one width, so that few shapes of batch occur."""
    labels = ["abc1", "cab2", "1cca", "b2a", "ab12", "21c", "cba1", "bbc", "a1b2", "2acb"]
    return write_lines(tmp_path_factory.mktemp("few"), labels)


@pytest.fixture(scope="module")
def trained(configure, few_lines, tmp_path_factory):
    """The config and the last report of a short run."""
    changes = {"train__steps": 6, "train__log_every": 3, "train__ema": 0.9}
    config = configure(tmp_path_factory.mktemp("trained"), few_lines, **changes)
    return config, list(fitting(config))[-1]


def last_checkpoint(config):
    return step_folder(folder_of(config), config.train.steps)


def test_it_keeps_the_rules_that_a_new_family_is_tried_on(configure, tmp_path, few_lines):
    model = set_up_here(configure(tmp_path, few_lines)).model
    was_capturable = model.is_capturable
    try_out(model)
    assert model.is_capturable == was_capturable


def test_no_family_imports_pytorch_to_read_a_config():
    code = "import sys, raytrain_ocr; raytrain_ocr.load_config(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_it_learns_a_batch(configure, tmp_path, few_lines):
    setup = set_up_here(configure(tmp_path, few_lines, data__augment="none"))
    batch = setup.loader.batch(0)
    results = [setup.plain_step(batch, number, 0.01) for number in range(12)]
    assert not any(result.skipped for result in results)
    assert results[0].loss < 4 * setup.model.uniform_loss(batch.canvas)  # Or it would diverge.
    assert results[-1].loss < 0.9 * results[0].loss


def test_a_spare_slot_adds_nothing_to_the_loss(configure, tmp_path, few_lines):
    setup = set_up_here(configure(tmp_path, few_lines))
    model, part = setup.model.eval(), setup.loader.batch(0).parts[0]
    part.labels.weights[2:] = 0
    first_two = part.map(lambda tensor: tensor[:2])
    torch.testing.assert_close(model(*part[:2]), model(*first_two[:2]))


def test_micro_batches_add_up_to_the_whole_batch(configure, tmp_path, few_lines):
    """BatchNorm and dropout depend on how a batch is divided, so they are turned off."""

    def after_two_steps(size):
        changes = {"train__micro_batch_size": size, "train__freeze_batch_norm": True}
        setup = set_up_here(configure(tmp_path, few_lines, optim__name="sgd", **changes))
        for module in setup.model.modules():
            if isinstance(module, torch.nn.Dropout | DropPath):
                module.forward = lambda x: x
        results = [setup.plain_step(setup.loader.batch(n), n, 0.01) for n in range(2)]
        return len(setup.loader.batch(0).parts), (results, setup.model.state_dict())

    (parts, divided), (one, whole) = after_two_steps(2), after_two_steps(10)
    assert parts > one == 1
    torch.testing.assert_close(divided, whole, rtol=1e-3, atol=1e-5)


def test_a_replayed_step_equals_the_plain_one(configure, tmp_path):
    config = configure(tmp_path, write_lines(tmp_path, ["abc", "cab", "bca", "cba"]))
    if not set_up_here(config).model.is_capturable:
        pytest.skip("It says that no graph can capture it.")
    replayed, notes, replay = train(config, Tape, steps=7)
    assert (notes, bool(replay.graphs)) == ([], True)
    assert_same(replayed, train(config, None, steps=7)[0])


def test_a_resumed_run_ends_with_the_same_bytes(trained):
    whole, last = trained
    broken = with_values(whole, {"name": "broken"})
    assert list(fitting(broken, should_stop=lambda: True))[-1].step == 3
    assert list(fitting(broken))[-1].saved == last.saved
    ours, theirs = (Checkpoint.open(last_checkpoint(config)) for config in (broken, whole))
    assert ours.checksums == theirs.checksums


def test_a_moved_run_scores_as_it_did_in_validation(trained, tmp_path, few_lines):
    config, last = trained
    moved = shutil.copytree(folder_of(config).local, tmp_path / "elsewhere")
    assert dict(Reader(moved).evaluate(few_lines)).items() >= last.saved.best_metrics.items()


def test_a_line_is_read_the_same_alone_and_among_others(trained, few_lines):
    reader = Reader(last_checkpoint(trained[0]).uri)
    images = sorted(few_lines.parent.glob("images/*"))
    together, (alone,) = reader.read(images), reader.read(images[3:4])
    assert (alone.text, alone.confidence) == (
        together[3].text,
        pytest.approx(together[3].confidence, rel=1e-2),
    )


@pytest.mark.slow
def test_an_export_reads_as_its_checkpoint_or_is_refused(trained, tmp_path, few_lines):
    saved, file = last_checkpoint(trained[0]), tmp_path / "model.onnx"
    if type(Checkpoint.open(saved).network()).onnx_graph is Recognizer.onnx_graph:
        with pytest.raises(InputError, match="cannot be exported"):
            export(saved.uri, file)
        return
    export(saved.uri, file)
    images = sorted(few_lines.parent.glob("images/*"))
    by_export, by_checkpoint = (Reader(model).read(images) for model in (file, saved.uri))
    for exported, expected in zip(by_export, by_checkpoint, strict=True):
        assert exported.text == expected.text
        assert exported.confidence == pytest.approx(expected.confidence, rel=1e-2)
