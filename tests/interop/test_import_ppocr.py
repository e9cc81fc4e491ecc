"""PP-OCR's recognition configs become a fine-tuning of the matching pretrained model."""

import pytest
import yaml
from support import ROOT
from support.command_line import run

from raytrain_ocr import load_config
from raytrain_ocr.errors import InputError
from raytrain_ocr.interop.configs import import_config

V3, MOBILE, V4_SERVER, V6 = "MobileNetV1Enhance", "PPLCNetV3", "PPHGNet_small", "PPLCNetV4"
MAIN = "PP-OCRv5_mobile_rec_pretrained.pdparams"
RECIPE = ROOT / "experiments/finetune.yaml"


def network(backbone, **options):
    return {"Backbone": {"name": backbone} | options, "Head": {"name": "MultiHead"}}


def write(folder, architecture, file="mine.yml", dictionary="chars.txt", **settings):
    training = {"data_dir": "crops", "label_file_list": ["a.txt", "b.txt"], "ratio_list": [1, 0.25]}
    peer = {
        "Global": {"epoch_num": 77, "character_dict_path": dictionary, "use_space_char": True}
        | settings,
        "Optimizer": {"name": "Adam", "lr": {"name": "Cosine", "learning_rate": 0.07}},
        "Architecture": {"model_type": "rec"} | architecture,
        "Metric": {"main_indicator": "acc"},
        "Train": {
            "dataset": training | {"transforms": [{"RecConAug": {"prob": 0.4}}, {"RecAug": None}]},
            "loader": {"batch_size_per_card": 48},
        },
        "Eval": {"dataset": {"data_dir": "crops", "label_file_list": ["c.txt"]}},
    }
    (folder / file).write_text(yaml.safe_dump(peer))
    return str(folder / file)


def base_and_notes(*arguments, **settings):
    imported = import_config(write(*arguments, **settings))
    base = imported.config.train.init_from
    return base.removeprefix("hf://PaddlePaddle/"), " ".join(imported.peer.notes)


def test_the_recipe_is_ours_and_the_data_is_theirs(tmp_path):
    peer = write(tmp_path, network(V6, model_size="small"), dictionary="x/ppocrv6_dict.txt")
    printed = run("import", "config", peer).stdout
    assert yaml.safe_load(printed) == {
        "name": "mine",
        "data": {
            "train": [
                {"path": "a.txt", "root": "crops"},
                {"path": "b.txt", "weight": 0.25, "root": "crops"},
            ],
            "val": [{"path": "c.txt", "root": "crops"}],
        },
        "train": {
            "init_from": "ppocrv6-small",
            "steps": "auto",
            "batch_size": 8,
            "metric": "accuracy",
        },
    }
    assert "#   Optimizer.lr.learning_rate\n" in printed
    assert "training from scratch" in printed.replace("\n# ", " ")

    (tmp_path / "ours.yaml").write_text(printed)
    ours, recipe = (
        load_config(tmp_path / "ours.yaml"),
        load_config(RECIPE, ["train.metric=accuracy"]),
    )
    assert (ours.model, ours.train, ours.optim) == (recipe.model, recipe.train, recipe.optim)
    assert ours.data.augment == recipe.data.augment


@pytest.mark.parametrize(
    ("backbone", "dictionary", "expected"),
    [
        (V3, "ppocr_keys_v1.txt", "PP-OCRv5_mobile_rec_onnx"),
        (V3, "en_dict.txt", "en_PP-OCRv5_mobile_rec_onnx"),
        (V3, "chinese_cht_dict.txt", "PP-OCRv5_mobile_rec_onnx"),
        (V3, "japan_dict.txt", "PP-OCRv5_mobile_rec_onnx"),
        (V3, "cyrillic_dict.txt", "cyrillic_PP-OCRv5_mobile_rec_onnx"),
        (V3, "ka_dict.txt", "PP-OCRv5_mobile_rec_onnx"),
        (MOBILE, "ppocr_keys_v1.txt", "PP-OCRv5_mobile_rec_onnx"),
        (MOBILE, "korean_dict.txt", "korean_PP-OCRv5_mobile_rec_onnx"),
        (MOBILE, "ppocrv5_dict.txt", "PP-OCRv5_mobile_rec_onnx"),
        (MOBILE, "ppocrv5_en_dict.txt", "en_PP-OCRv5_mobile_rec_onnx"),
        (MOBILE, "ppocrv5_eslav_dict.txt", "eslav_PP-OCRv5_mobile_rec_onnx"),
        (V4_SERVER, "ppocr_keys_v1.txt", "PP-OCRv5_server_rec_onnx"),
        (V4_SERVER, "ppocrv4_doc_dict.txt", "PP-OCRv5_server_rec_onnx"),
        (V4_SERVER, "en_dict.txt", "PP-OCRv5_server_rec_onnx"),
        ("PPHGNetV2_B4", "ppocrv5_dict.txt", "PP-OCRv5_server_rec_onnx"),
        ("PPHGNetV2_B4", "ppocrv5_th_dict.txt", "th_PP-OCRv5_mobile_rec_onnx"),
        (V6, "ppocrv6_tiny_dict.txt", "ppocrv6-tiny"),
    ],
)
def test_an_official_dictionary_names_the_model(tmp_path, backbone, dictionary, expected):
    imported = import_config(write(tmp_path, network(backbone), dictionary=f"x/{dictionary}"))
    assert imported.config.train.init_from.removeprefix("hf://PaddlePaddle/") == expected
    assert imported.config.data.dictionary is None
    assert list(imported.peer.missing_files) == ["a.txt", "b.txt", "crops", "c.txt"]
    assert ("No published model" in " ".join(imported.peer.notes)) == (dictionary == "ka_dict.txt")


@pytest.mark.parametrize("option", ["model_size", "config_name"])
@pytest.mark.parametrize("size", ["tiny", "small", "medium"])
def test_the_backbones_size_outranks_the_names(tmp_path, option, size):
    architecture = network(V6, **{option: size})
    base, _ = base_and_notes(tmp_path, architecture, model_name="PP-OCRv6_small_rec")
    assert base == f"ppocrv6-{size}"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model_name": "latin_PP-OCRv5_mobile_rec"}, "latin_PP-OCRv5"),
        ({"file": "en_PP-OCRv4_rec.yml"}, "en_PP-OCRv5"),
        ({"file": "ch_PP-OCRv4_rec.yml"}, "PP-OCRv5"),
        ({"file": "plate_PP-OCRv5_mobile_rec.yml"}, "PP-OCRv5"),  # Not Telugu, which is `te`.
        ({"file": "en_PP-OCRv4_rec.yml", "dictionary": "ppocrv5_dict.txt"}, "PP-OCRv5"),
        ({"pretrained_model": MAIN, "dictionary": "ppocrv5_latin_dict.txt"}, "latin_PP-OCRv5"),
        ({"pretrained_model": MAIN, "model_name": "korean_PP-OCRv5_mobile_rec"}, "korean_PP-OCRv5"),
        ({"model_name": "PP-OCRv5_mobile_rec", "dictionary": "ppocr_keys_v1.txt"}, "PP-OCRv5"),
        ({"model_name": "PP-OCRv5_mobile_rec", "dictionary": "ppocrv5_th_dict.txt"}, "th_PP-OCRv5"),
        ({"pretrained_model": "m/en_PP-OCRv4_rec_train/best_accuracy"}, "en_PP-OCRv5"),
        ({"pretrained_model": "m/el_PP-OCRv5_mobile_rec", "model_name": "Signs"}, "el_PP-OCRv5"),
        (
            {
                "pretrained_model": "https://example.org/ta_PP-OCRv5_mobile_rec_pretrained.pdparams",
                "model_name": "PP-OCRv4_mobile_rec",
            },
            "ta_PP-OCRv5",
        ),
    ],
)
def test_an_edited_copy_is_told_by_its_best_clue(tmp_path, settings, expected):
    base, notes = base_and_notes(tmp_path, network(MOBILE), **settings)
    assert base == f"{expected}_mobile_rec_onnx"
    assert "own weights" not in notes


@pytest.mark.parametrize(
    ("backbone", "expected"), [(MOBILE, "PP-OCRv5_mobile_rec_onnx"), (V6, "ppocrv6-small")]
)
def test_without_a_clue_the_main_model_is_named(tmp_path, backbone, expected):
    base, notes = base_and_notes(tmp_path, network(backbone), dictionary=None)
    assert base == expected
    assert "For another base, set train.init_from" in notes


def test_a_distillation_gives_its_student(tmp_path):
    student = network(MOBILE) | {"pretrained": "en_PP-OCRv4_rec_train/student.pdparams"}
    models = {"Teacher": network(V4_SERVER), "Student": student}
    base, notes = base_and_notes(tmp_path, {"Models": models})
    assert base == "en_PP-OCRv5_mobile_rec_onnx"
    assert "the student of its distillation" in notes


def test_v3_may_have_only_its_ctc_head(tmp_path):
    single = network(V3) | {"Neck": {"encoder_type": "svtr"}, "Head": {"name": "CTCHead"}}
    assert base_and_notes(tmp_path, single)[0] == "PP-OCRv5_mobile_rec_onnx"


def test_a_users_dictionary_is_kept(tmp_path):
    (tmp_path / "chars.txt").write_text("a\nb\n")
    data = import_config(write(tmp_path, network(V6), use_space_char=False)).config.data
    assert (data.dictionary, data.space) == (str(tmp_path / "chars.txt"), False)

    peer = write(tmp_path, network(MOBILE), dictionary="ppocrv5_korean_dict.txt")
    config = import_config(peer, str(tmp_path / "chars.txt")).config
    assert (config.data.dictionary, config.data.space) == (str(tmp_path / "chars.txt"), True)
    assert config.train.init_from == "hf://PaddlePaddle/korean_PP-OCRv5_mobile_rec_onnx"


@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("가나다라마바사아", "korean_PP-OCRv5_mobile_rec_onnx"),
        ("αβγδεζηθάέήίόύώ", "el_PP-OCRv5_mobile_rec_onnx"),
        ("αβγδεζηθéü", "ppocrv6-small"),
        ("אבגדהוזח", "ppocrv6-small"),
    ],
)
def test_the_letters_of_a_users_dictionary_choose_the_script(tmp_path, letters, expected):
    (tmp_path / "chars.txt").write_text("\n".join("abcdefghijklmnopqrstuvwxyz" + letters))
    base, notes = base_and_notes(tmp_path, network(V6))
    assert (base, "No published model reads its script" in notes) == (expected, "א" in letters)


def test_arabic_runs_from_right_to_left(tmp_path):
    imported = import_config(write(tmp_path, network(MOBILE), dictionary="ppocrv5_arabic_dict.txt"))
    assert yaml.safe_load(imported.as_yaml())["model"] == {"direction": "rtl"}


@pytest.mark.parametrize("key", ["pretrained_model", "checkpoints"])
def test_a_users_weights_must_be_converted(tmp_path, key):
    weights = "output/en_PP-OCRv5_mobile_rec/best_accuracy.pdparams"
    base, notes = base_and_notes(tmp_path, network(MOBILE), **{key: weights})
    assert base == "en_PP-OCRv5_mobile_rec_onnx"
    assert f"Its own weights, {weights}, are not used" in notes
    assert "paddle2onnx (in a separate virtual environment" in notes
    assert "import weights" not in notes


def test_import_weights_says_how_to_convert(tmp_path):
    peer = write(tmp_path, network(MOBILE))
    message = run("import", "weights", peer, "best.pdparams", tmp_path / "out", status=2).output
    assert "To use best.pdparams, export the weights" in " ".join(message.split())
    assert message.count("paddle2onnx") == 1
    assert not (tmp_path / "out").exists()


V2 = network(V3) | {"Neck": {"encoder_type": "rnn"}, "Head": {"name": "CTCHead"}}


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        (network(MOBILE) | {"model_type": "det"}, "it is a detection config"),
        (network("MobileNetV3") | {"model_type": "cls"}, "it is a classification config"),
        (V2, "MobileNetV1Enhance, is not SVTR .* or a recogniser of PP-OCRv3 to v6"),
        ({"Models": {"Student": V2}}, "Its student must be PP-OCRv3 to v6"),
        (network(MOBILE) | {"pretrained": ["a", "b"]}, "a value has the wrong type"),
    ],
)
def test_other_configs_are_refused(tmp_path, architecture, message):
    with pytest.raises(InputError, match=message):
        import_config(write(tmp_path, architecture))
