"""Plugins with a network, an augmentation or a format. The example is that of the manual."""

import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from support import (
    SMALL_SVTR,
    fitting,
    folder_of,
    packed,
    set_up_here,
    small_config,
    weights_at,
)
from support.command_line import run
from support.plugins import documented, forget
from support.tape import Tape, assert_same
from support.tape import train as train_steps

from raytrain_ocr import InputError, Reader, load_config, tune
from raytrain_ocr.config import with_values
from raytrain_ocr.config.augmentation import Strength
from raytrain_ocr.data.splits import open_dataset
from raytrain_ocr.files.location import Location
from raytrain_ocr.inference.bulk.part_predictor import PortableModel
from raytrain_ocr.orchestration.search.sampler import Sampler
from raytrain_ocr.orchestration.search.space import Space
from raytrain_ocr.orchestration.search.trials import Trial
from raytrain_ocr.plugins import registry
from raytrain_ocr.plugins.shipping import Shipment
from raytrain_ocr.runs.checkpoint import Checkpoint
from raytrain_ocr.runs.identity import Resumption, as_yaml, claim
from raytrain_ocr.training.plan import make_plan

EXAMPLE, EXAMPLE_CONFIG = documented("class Crnn"), documented("name: crnn")
HEADER = """
import random, numpy, torch
from torch import nn
from raytrain_ocr import register_augmentation, register_format, register_model
"""
MARKER = "\nopen(__file__ + '.imported', 'w').close()\n"
SIZES = {"sizes": [[16, 32], [16, 64]]}
SMALL_CRNN = {"name": "crnn", "width": 8, "hidden": 32, "image": SIZES}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Tests edit a file within a second.
    yield
    forget()


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def as_bars(lines, file):
    rows = (row.split("\t") for row in lines.read_text().splitlines())
    write(file, "".join(f"{label}|{lines.parent / image}\n" for image, label in rows))
    return file


def example_config(folder, lines, **changes):
    """The example, imported from a folder that is deleted before any worker could look there."""
    write(folder / "code/my_plugin.py", EXAMPLE)
    write(folder / "code/crnn.yaml", EXAMPLE_CONFIG)
    bars = as_bars(lines, folder / "lines.bars")
    small = {"storage": folder / "runs", "model": SMALL_CRNN, "data.train": bars, "data.val": bars}
    small |= {"train.batch_size": 20, "cluster.device": "cpu", "cluster.cpus_per_worker": 1}
    config = load_config(folder / "code/crnn.yaml", small | changes)
    shutil.rmtree(folder / "code")
    return config


@pytest.fixture(scope="module")
def trained(tmp_path_factory, lines):
    """The config of a finished run, whose plugin this process has then forgotten."""
    changes = {"train.steps": 200, "train.validate_every": 200, "optim.lr": 0.01, "model.ngram": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        config = example_config(tmp_path_factory.mktemp("plugin"), lines, **changes)
        claim(folder_of(config), config, {}, Resumption(begun=False))
        assert list(fitting(config))[-1].saved.best_metrics["accuracy"] > 0.9
    forget()
    return config


@pytest.fixture
def imported():
    """Puts the example where it can be found. Returns a function that says if it was imported."""
    write("my_plugin.py", EXAMPLE + MARKER)
    sys.path.append(str(Path.cwd()))
    return Path("my_plugin.py.imported").exists


def first_sample(lines):
    image, label = lines.read_text().splitlines()[0].split("\t")
    return lines.parent / image, label


def test_a_search_varies_a_plugin_whose_file_its_workers_lack(cluster, tmp_path, lines):
    """One process runs both trials, and each must equal a run of its own."""
    space = {
        "model.hidden": {"choice": [24]},
        "data.augment_strength.streak": {"grid": [1, 0]},
        "data.augment_strength.blur": {"choice": [0.5]},
    }
    search = {"tune.space": space, "tune.trials": 2, "tune.concurrency": 1, "tune.prune_after": 1}
    config = example_config(tmp_path, lines, **search, **{"train.steps": 4})
    result = tune(config)
    trials = [trial for trial in result.trials if trial.params]
    assert {trial.params["data.augment_strength.streak"] for trial in trials} == {0, 1}
    weights = []
    for trial in trials:
        alone = with_values(config, trial.params | {"name": trial.name})
        list(fitting(alone))
        weights.append(weights_at(with_values(config, {"name": trial.name}), 4))
        stored = Checkpoint.open(
            folder_of(config) / f"search/{trial.name}/checkpoints/step-00000004"
        )
        torch.testing.assert_close(stored.tensors("model.safetensors"), weights[-1])
    assert not torch.equal(*(each["classifier.weight"] for each in weights[:2]))
    best = (tmp_path / "runs/crnn/search/best.yaml").read_text()
    assert str(tmp_path / "code/my_plugin.py") in best

    image, _ = first_sample(lines)
    (expected,) = Reader(result.best.best_checkpoint).read([image])
    forget()  # The logged model brings its plugin.
    (manifest,) = Path(config.storage).rglob("MLmodel")
    table = pandas.DataFrame({"image": [image.read_bytes()]})
    served = mlflow.pyfunc.load_model(str(manifest.parent)).predict(table)
    assert served["confidence"][0] == pytest.approx(expected.confidence)


def test_no_route_to_a_checkpoint_imports_its_plugin(cluster, trained, imported, lines):
    config, folder, (image, _) = trained, folder_of(trained), first_sample(lines)
    best = Checkpoint.find(str(folder)).folder
    write("empty.yaml", "")
    data = [f"data.train={lines}", f"data.val={lines}", "cluster.device=cpu"]
    for arguments in [
        ["eval", folder, lines],
        ["eval", folder, lines, "model.beam=2"],
        ["predict", best, image],
        ["predict", folder, image, "--out", "results"],
        ["label", folder, image.parent, "labelled"],
        ["compare", folder, best, lines],
        ["export", folder, "model.onnx"],
        ["data", "check", lines, f"train.init_from={folder}"],
        ["train", "empty.yaml", *data, f"storage={config.storage}", "name=crnn"],
        ["doctor", f"train.init_from={folder}"],
        ["train", "empty.yaml", *data, f"train.init_from={folder}"],
        ["train", "empty.yaml", *data, f"train.teacher={folder}", "data.unlabelled=others"],
    ]:
        write("others/keep", "")
        Image.new("L", (40, 14), 200).save("others/new.png")
        assert "add --plugin my_plugin" in run(*arguments, status=2).output, arguments
    with pytest.raises(InputError, match="import it in Python"):
        Reader(str(folder))
    assert "crnn" in run("runs", "--storage", config.storage).stdout
    assert Checkpoint.find(str(folder)).config.model.hidden == 32
    assert not imported()


@pytest.mark.parametrize("allow", [["--plugin", "my_plugin"], ["plugins=[./my_plugin.py]"]])
@pytest.mark.slow
def test_commands_take_the_plugin(trained, imported, lines, allow):
    folder, (image, label) = folder_of(trained), first_sample(lines)
    assert run("predict", folder, image, *allow).stdout.split("\t")[1] == label
    assert imported()
    bars = as_bars(lines, "lines.bars")
    assert "accuracy" in run("eval", folder, bars, *allow).stdout
    assert len(run("predict", folder, bars, *allow).stdout.splitlines()) == 40
    run("label", folder, image.parent, "labelled", *allow)


@pytest.mark.slow
def test_an_export_needs_no_plugin(trained, imported, lines):
    image, label = first_sample(lines)
    run("export", folder_of(trained), "model.onnx", "--plugin", "my_plugin")
    forget()
    Path("my_plugin.py.imported").unlink()
    assert Reader("model.onnx").read([image])[0].text == label
    assert not imported()


@pytest.mark.slow
def test_a_plugins_model_is_a_base_and_travels_to_a_predictor(trained, imported, lines, tmp_path):
    base = {"train__init_from": str(folder_of(trained)), "plugins": ["my_plugin"]}
    config = small_config(tmp_path, lines, SMALL_CRNN, **base)
    assert list(fitting(config))[-1].saved.base_metrics["accuracy"] > 0.9

    portable, _ = PortableModel.open(str(folder_of(config)), ["plugins=[./my_plugin.py]"])
    Path("my_plugin.py").unlink()
    image, label = first_sample(lines)
    reader = "__import__('raytrain_ocr').Reader(sent.engine('cpu'))"
    assert elsewhere(portable, f"{reader}.read([{str(image)!r}])[0].text") == label


def elsewhere(sent, expression):
    """Evaluates an expression in a new process, which finds nothing in the working directory."""
    code = f"import pickle, sys; sent = pickle.load(sys.stdin.buffer); print({expression})"
    done = subprocess.run(
        [sys.executable, "-P", "-c", code], input=pickle.dumps(sent), capture_output=True
    )
    return done.stdout.decode().strip() or done.stderr.decode()


@pytest.mark.slow
def test_a_package_travels_with_its_data_and_its_neighbours():
    register = "from raytrain_ocr import register_augmentation as register\n"
    write("kit/__init__.py", "from . import parts")
    write("kit/word.txt", "data")
    write("kit/.env", "a password")
    write("kit/parts.py", f"""{register}import pathlib
@register
def tell(images, strength, draws):
    import neighbour
    return pathlib.Path(__file__).with_name("word.txt").read_text() + neighbour.WORD
""")  # fmt: skip
    write("neighbour.py", "WORD = ' and neighbour'")
    write("unrelated.py", "")
    load_config({"plugins": ["kit"]})
    exec(f"{register}register('typed')(lambda a, b, c: ', and a notebook')", {"__name__": "cell"})
    write("neighbour.py", "WORD = ' and a later edit'")
    shipment = Shipment.pack()
    assert set(shipment.files) == {
        "kit/__init__.py", "kit/parts.py", "kit/word.txt", "neighbour.py"
    }  # fmt: skip
    shutil.rmtree("kit")
    entries = "sys.modules['raytrain_ocr.plugins.registry'].AUGMENTATIONS.values()"
    told = elsewhere(shipment, f"sent.install() or ''.join(e.value(0, 0, 0) for e in {entries})")
    assert told == "data and neighbour, and a notebook"


@pytest.mark.slow
def test_a_node_that_lacks_a_library_is_named():
    write("site/library.py", "")
    sys.path.append(str(Path("site").absolute()))
    write("needy.py", "import library")
    load_config({"plugins": ["needy"]})
    del sys.modules["library"]
    message = "On the node .*needy cannot be imported.*No module named 'library'"
    assert re.search(message, elsewhere(Shipment.pack(), "sent.install()"))


def model(body, arguments="", name=""):
    return f"""@register_model({name})
class Net(nn.Module):
    def __init__(self{arguments}):
        super().__init__()
        self.layer = nn.Linear(16, 4)
    def forward(self, x):
        rows = x[:, 0].mT
        return {body}
"""


GOOD = model("self.layer(rows)", ", depth: int = 2, kernel=(3, 3)")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("1 / 0", r"faulty cannot be imported: ZeroDivisionError.*\(faulty.py, line 5\)"),
        ("def (", "faulty cannot be imported: SyntaxError.*faulty.py, line 5"),
        ("raise SystemExit(3)", "faulty cannot be imported: SystemExit"),
        (GOOD + "import not_installed", "No module named 'not_installed'"),
        (model("x", name="'vit'"), "the model 'vit': that name is built in"),
        ("register_format('tab')(print)", "the format 'tab': that name is built in"),
        ("register_augmentation('blur')(print)", "'blur': that name is built in"),
        ("register_augmentation('a.b')(print)", "only letters"),
        (GOOD + "register_model('net')(nn.ReLU)", "faulty.Net has that name"),
        ("register_augmentation('a')(lambda images: 0)", r"\(images, strength, draws\)"),
        (model("x", ", depth"), "`depth` needs a default"),
        (model("x", ", beam=1"), "model.beam has another meaning"),
        (model("x", ", act: nn.Module = None"), "types that YAML can hold"),
        (model("x", ", act=nn.ReLU"), "types that YAML can hold"),
        (model("x", name="image={'channels': 7}"), "default for model.image.channels"),
        (model("x"), r"\(batch, frames, dim\).*returns \(3, 1, 16, 32\)"),
        (model("self.layer(rows).transpose(0, 1)"), r"returns \(32, 3, 4\)"),
        (model("self.layer(rows).mT"), "its last axis has 32, 64"),
        (model("(self.layer(rows),)"), "returns tuple"),
        (model("self.layer(x)"), r"fails on images of .*\(faulty.py, line 12\)"),
        (model("rows"), "no gradient to encoder.layer.weight, encoder.layer.bias"),
        ("register_model('net')(lambda: 3)", "must be an nn.Module"),
    ],
)
def test_a_faulty_plugin_gets_one_clear_error(tmp_path, lines, code, message):
    write("faulty.py", f"{HEADER}{code}\n")
    with pytest.raises(InputError, match=message) as raised:
        config = small_config(tmp_path, lines, {"name": "net", "image": SIZES}, plugins="faulty")
        make_plan(config, packed(config))
    assert "\n" not in str(raised.value)
    assert "faulty" in sys.modules or not registry.MODELS.of_plugins


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["plugins=[absent]"], "absent is not installed, and is not in"),
        (["plugins=[runs]"], "runs is not installed"),
        (["plugins=[absent.py]"], "does not exist"),
        (["plugins=[a b]"], "is neither"),
        (["plugins=[json]"], "has the same name as the module"),
        (["model.name=net"], "not one of .* add --plugin MODULE"),
        (["plugins=good", "model.name=net", "model.depth=x"], "line: model.depth cannot be 'x'"),
        (["plugins=good", "model.name=net", "model.dept=1"], "Did you mean `model.depth`"),
        (["data.augment_strength.blurr=1"], "command line: .*'blurr' is not one of shrink"),
        (["data.augment_strength.blur=-1"], "data.augment_strength.blur cannot be"),
    ],
)
def test_a_mistake_in_the_config_is_named(overrides, message):
    write("good.py", HEADER + GOOD)
    write("json.py", "")
    write("runs/keep", "")
    with pytest.raises(InputError, match=message):
        load_config(None, overrides)


def test_settings_are_typed_keys_that_a_change_of_model_drops():
    write("site/installed.py", HEADER + GOOD)
    sys.path.append(str(Path("site").absolute()))
    given = ["plugins=[installed]", "model.name=net", "model.kernel=[1, 5]", "model.beam=3"]
    config = load_config({"model": {"name": "svtr-tiny", "out_dim": 8}}, given)
    assert config.public()["model"].items() >= {"depth": 2, "kernel": [1, 5]}.items()
    searched = with_values(config, {"tune.space": {"model.depth": {"uniform": [1, 9]}}})
    sampler = Sampler(Space(searched))
    assert type(sampler.suggest([Trial(0, sampler.first)])["model.depth"]) is int
    built_in = load_config({"model": {"name": "svtr-tiny", "beam": 3}})
    assert with_values(config, {"model.name": "svtr-tiny"}).model == built_in.model


@pytest.mark.parametrize(("factor", "capturable"), [("2", True), ("random.random()", False)])
def test_a_network_that_draws_on_the_host_is_not_captured(tmp_path, lines, factor, capturable):
    write("own.py", HEADER + model(f"self.layer(rows) * {factor}"))
    config = small_config(tmp_path, lines, {"name": "net", "image": SIZES}, plugins="own")
    assert make_plan(config, packed(config)).model.is_capturable == capturable


@pytest.mark.slow
def test_weights_of_another_version_are_refused(trained):
    write("my_plugin.py", EXAMPLE.replace("bias=False", "bias=True"))
    with pytest.raises(InputError, match="my_plugin does not fit its stored weights"):
        Reader(str(folder_of(trained)), ["plugins=[my_plugin]"])


def test_a_checkpoint_opens_without_its_augmentation_and_format(imported, tmp_path, lines):
    settings = {"plugins": "my_plugin", "data__format": "bars"}
    bars = Path(as_bars(lines, "lines.txt"))
    config = small_config(tmp_path, bars, data__augment_strength__streak=1, **settings)
    list(fitting(config))
    forget()
    Path("my_plugin.py.imported").unlink()
    assert Reader(str(folder_of(config))).evaluate(lines)["samples"] == 40
    assert not imported()


def test_a_changed_format_is_packed_again(tmp_path, lines):
    def labels(code):
        forget()
        write("my_plugin.py", code)
        config = small_config(tmp_path, bars, plugins="my_plugin")
        return list(packed(config).open()[0].dataset.labels())

    bars = as_bars(lines, "lines.bars")
    before = labels(EXAMPLE)
    after = labels(EXAMPLE.replace("yield image, label", "yield image, label.upper()"))
    assert after == [label.upper() for label in before] != before


@pytest.mark.parametrize(
    ("rows", "outcome"),
    [
        ("[(f.name, f.name[0]) for f in source.place.children()]", 40),
        ("[(f.read(), 'a') for f in source.place.children()]", 40),
        ("[('0.png', 1)]", r"Row 1 of .* is \('0.png', 1\)"),
        ("[('0.png', 'a'), (b'', 'b')]", "Row 2 of"),
        ("{}['key']", r"cannot read .*KeyError.*\(own.py, line 5\)"),
    ],
)
def test_a_format_reads_a_folder_or_is_refused(lines, rows, outcome):
    write("own.py", f"{HEADER}register_format('own')(lambda source: {rows})")
    config = load_config({"plugins": "own", "data": {"format": "own"}})

    def readable():
        with open_dataset(str(lines.parent / "images"), config) as dataset:
            return dataset.readable.sum()

    if isinstance(outcome, int):
        assert readable() == outcome
    else:
        with pytest.raises(InputError, match=outcome):
            readable()


UNCAPTURABLE = """
@register_augmentation
def host(images, strength, draws, extents):
    shift = random.random() + numpy.random.rand() + torch.rand(()).item()
    return images + 30 * strength * shift + extents[0, 0].item()
"""


def test_an_augmentation_that_needs_the_host_is_not_frozen_by_a_graph(tmp_path, lines):
    write("own.py", HEADER + UNCAPTURABLE)
    one_shape = SMALL_SVTR | {"image": {"sizes": [[16, 64]], "fit": "pad"}}
    config = small_config(tmp_path, lines, one_shape, plugins="own", data__augment_strength__host=1)
    replayed, notes, replay = train_steps(config, Tape)
    assert (notes, len(replay.graphs)) == ([], 1)
    assert_same(replayed, train_steps(config, None)[0])

    loader = set_up_here(config).loader
    images = loader.batch(5).parts[0].images
    assert torch.equal(images.pixels, list(loader.batches(range(2, 7)))[3].parts[0].images.pixels)
    assert not (images.pixels * ~images.mask()).any()
    plain = set_up_here(with_values(config, {"data.augment_strength.host": 0})).loader
    assert not torch.equal(images.pixels, plain.batch(5).parts[0].images.pixels)


def test_draws_do_not_depend_on_micro_batches_and_a_resume_repeats_them(imported, tmp_path, lines):
    config = small_config(
        tmp_path, lines, SMALL_CRNN, plugins="my_plugin", data__augment_strength__streak=1
    )
    whole, halves = (
        set_up_here(with_values(config, {"train.micro_batch_size": size})).loader.batch(3)
        for size in (10, 5)
    )
    joined = torch.cat([part.images.pixels for part in halves.parts])
    assert torch.equal(whole.parts[0].images.pixels[: whole.samples], joined[: whole.samples])

    resumed = with_values(config, {"name": "resumed"})
    list(fitting(config))
    assert list(fitting(resumed, should_stop=lambda: True))[-1].step == 4
    list(fitting(resumed))
    torch.testing.assert_close(weights_at(resumed, 8), weights_at(config, 8))


def test_the_preview_shows_each_strength(imported, lines):
    def sheet(*overrides):
        run("data", "preview", lines, "--count=8", "model.name=svtrv2-nano", *overrides)
        return np.asarray(Image.open("preview.png")).tobytes()

    plain = sheet("data.augment=none")
    assert sheet(*(f"data.augment_strength.{name}=0" for name in Strength._fields)) == plain
    assert sheet("data.augment=none", "data.augment_strength.blur=1") != plain
    streak = ["data.augment=none", "--plugin=my_plugin", "data.augment_strength.streak=1"]
    assert sheet(*streak) != plain


AUGMENTATION = (
    HEADER
    + """
@register_augmentation("streak")
def streak(images, strength, draws):
    return images
"""
)


def test_a_stored_config_finds_a_module_of_a_package_beside_the_first_config():
    write("exp/pkg/__init__.py", "")
    write("exp/pkg/aug.py", AUGMENTATION)
    write("exp/config.yaml", "plugins: [pkg.aug]")
    write("runs/best.yaml", as_yaml(load_config("exp/config.yaml")))
    forget()
    sys.path.remove(str(Path("exp").absolute()))
    load_config("runs/best.yaml")
    assert registry.registering_modules() == ["pkg.aug"]


def test_a_run_does_not_lose_a_plugins_augmentation_unnoticed(tmp_path):
    write("aug.py", AUGMENTATION)
    folder, config = Location.of(tmp_path / "run"), load_config({"plugins": ["aug"]})
    streaked = load_config({"plugins": ["aug"]}, ["data.augment_strength.streak=0.8"])
    claim(folder, streaked, {}, Resumption(begun=False))
    with pytest.raises(InputError, match=r"streak was 0\.8"):
        claim(folder, config, {}, Resumption(begun=True))
