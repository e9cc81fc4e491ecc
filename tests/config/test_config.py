import pytest
import yaml
from support import ROOT

from raytrain_ocr import InputError, load_config
from raytrain_ocr.config import flatten, with_values
from raytrain_ocr.config.registry import preset_of, presets


def from_text(tmp_path, text, overrides=()):
    (tmp_path / "c.yaml").write_bytes(text.encode())
    return load_config(tmp_path / "c.yaml", overrides)


def test_layers_apply_in_order(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_OCR_DEFAULTS", "'storage=/a b' seed=1 optim.lr=1")
    config = from_text(tmp_path, "seed: 2\noptim: {lr: 2, momentum: 0.5}", ["optim.lr=3"])
    assert (config.storage, config.seed, config.optim.lr) == ("/a b", 2, 3)
    assert (config.optim.momentum, config.optim.name) == (0.5, "muon")


def test_yaml_does_not_guess_types(tmp_path):
    text = "\ufeffname: no\r\nseed: 0123\r\nstorage: 007\r\noptim: {lr: 1e-3}\r\ntrain:\r\n"
    config = from_text(tmp_path, text, ["data.train=a #1: b.txt"])
    assert (config.name, config.seed, config.storage, config.optim.lr) == ("no", 123, "007", 0.001)
    assert config.data.train[0].path == "a #1: b.txt"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "seed: 1\noptim:\n  momentun: 1",
            r"line 3: unknown key `optim.momentun`.*`optim.momentum`",
        ),
        ("train: {lr: 1}", r"Did you mean `optim.lr`"),
        ("tune: {metric: cer}", r"Did you mean `train.metric`"),
        ("model: {name: vit, dims: 3}", r"`model.dims`.*`model.dim`"),
        ("model: {name: svtr}", "not one of .*svtr-tiny"),
        ("model: {depths: [1, 1, 1]}", "model.mixers needs 3 entries"),
        ("train:\n  metric: acc", "line 2: train.metric cannot be 'acc'"),
        ("train:\n  micro_batch_size: 0", "line 2: train.micro_batch_size .* or 'auto'"),
        ("optim: {lr: .nan}", "optim.lr cannot be"),
        ("seed: 1\nseed: 2", "line 2: `seed` is given twice"),
        ("name: ../up", "no slash"),
        ("train: 3", "train is a section"),
        ("a: *nowhere", "line 1: not valid YAML: found undefined alias"),
        ("- a", "not a config"),
        ("storage: s3://key:secret@bucket", "credentials"),
        ("tune: {space: {optim.lr: {uniform: [2, 1]}}}", "low below high"),
        ("a: " + "[" * 1000, "nested deeper"),
        ("a: &a [*a]", "nested deeper"),
        (
            "a0: &a0 [x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "values",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as caught:
        from_text(tmp_path, text)
    assert "secret" not in str(caught.value)


def test_the_search_space_is_replaced_whole_or_by_key():
    file = ROOT / "experiments/quickstart.yaml"
    whole = load_config(file, ["tune.space={optim.lr: {grid: [1, 2]}}"]).tune.space
    by_key = load_config(file, ["tune.space.optim.lr={grid: [1, 2]}"]).tune.space
    assert list(whole) == ["optim.lr"]
    assert by_key["optim.lr"] == whole["optim.lr"]
    assert by_key["optim.momentum"].uniform


def test_typed_epochs_beat_the_steps_of_the_file(tmp_path):
    assert from_text(tmp_path, "train: {steps: 9}", ["train.epochs=2"]).train.steps is None
    assert from_text(tmp_path, "", ["train.steps=9", "train.epochs=2"]).train.steps == 9


def test_another_model_name_keeps_only_the_users_own_changes():
    config = load_config({"model": {"name": "svtrv2-nano", "dropout": 0.3}})
    changed = with_values(config, {"model.name": "svtr-base"}).model
    assert (changed.dims, changed.dropout) == ([128, 256, 384], 0.3)


def test_no_credential_is_public():
    config = load_config({"tracking": {"uri": "https://me:p@ss@host:5000/path?token=secret"}})
    assert config.public()["tracking"]["uri"] == "https://host:5000/path"


@pytest.mark.parametrize("file", sorted(ROOT.glob("experiments/*.yaml")), ids=lambda f: f.name)
def test_experiments_survive_being_stored(file):
    config = load_config(file)
    assert load_config(config.public()).public() == config.public()


@pytest.mark.parametrize("name", list(filter(preset_of, presets())))
def test_each_key_is_described_in_the_reference_or_by_its_family(name):
    config = load_config({"model": {"name": name}})
    described = (ROOT / "docs/config.md").read_text() + (type(config.model).__doc__ or "")
    assert [key for key in flatten(config.public()) if f"`{key}`" not in described] == []


@pytest.mark.parametrize("name", ["svtrv2-base", "svtr-tiny", "vit"])
def test_naming_another_model_gives_that_model(tmp_path, name):
    """A run's files pin every dimension. Of the user's own changes, those of the task stay."""
    own = {"name": "svtrv2-nano", "out_dim": 160, "beam": 3, "image": {"widen": 0.75}}
    text = yaml.safe_dump(load_config({"model": own}).public())
    wanted = load_config({"model": {"name": name, "beam": 3, "image": {"widen": 0.75}}}).model
    assert from_text(tmp_path, text, [f"model.name={name}"]).model == wanted
    assert from_text(tmp_path, text, [f"model={{name: {name}}}"]).model == wanted
    assert with_values(load_config({"model": own}), {"model.name": name}).model == wanted
    assert from_text(tmp_path, text, ["model.name=svtrv2-nano"]).model.out_dim == 160


def test_naming_a_model_gives_it_though_the_file_names_none():
    base = load_config({"model": {"name": "svtrv2-base"}})
    assert load_config({"model": {"dims": [8, 16, 32]}}, ["model.name=svtrv2-base"]) == base
    assert load_config({"model": {"dim": 64}}, ["model.name=vit"]).model.dim == 64
