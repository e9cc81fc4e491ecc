"""`data.unlabelled`: a teacher labels lines, and the sure ones join the training."""

import shlex
import shutil

import pytest
from support import ROOT, STORED, draw, folder_of, packed, small_config, write_lines
from support.pages import LINES, flat_page, page_xml
from support.tiny_pretrained import write_ppocr
from support.tracking import without_ray  # noqa: F401

from raytrain_ocr import InputError, Reader, load_config, train, tune
from raytrain_ocr.config import flatten, with_values
from raytrain_ocr.config.schema import FINE_TUNING, SourceConfig
from raytrain_ocr.data.splits import open_dataset, pack_splits
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.storage.packing import cached_pack
from raytrain_ocr.data.trained_on import SeenImages
from raytrain_ocr.files.location import Location
from raytrain_ocr.labelling.conventions import conventions_of, follow
from raytrain_ocr.labelling.pseudo_labels import new_lines
from raytrain_ocr.runs.checkpoint import latest_valid_checkpoint

TEACHER = STORED / "v3/runs/svtr"
KNOWN = ["abc", "c1", "21a", "bb", "a2c1"]  # What it has learned.


@pytest.fixture
def unlabelled(tmp_path, lines):
    """Five lines that the teacher knows, a blank one, and all labelled images once more."""
    folder = shutil.copytree(lines.parent / "images", tmp_path / "scans")
    for text in KNOWN:
        draw(text, 101).save(folder / f"new-{text}.png")
    draw("   ", 101).save(folder / "blank.png")
    return folder


def student(tmp_path, lines, unlabelled, teacher=TEACHER, **changes):
    changes |= {"data__unlabelled": unlabelled, "train__teacher": teacher}
    return small_config(tmp_path / "runs", lines, **changes)


def taught(config, folder="teacher-labels"):
    with open_dataset((folder_of(config) / folder).uri, config) as dataset:
        columns = ("name", "label", "labelled_by")
        rows = ([dataset.value(c, row) for c in columns] for row in range(len(dataset)))
        return [(name.rpartition("/")[2], *others) for name, *others in rows]


@pytest.mark.slow
@pytest.mark.usefixtures("without_ray")
def test_sure_lines_are_trained_on_marked_and_never_validated(tmp_path, lines, unlabelled):
    teacher = shutil.copytree(TEACHER, tmp_path / "teacher")
    config = student(
        tmp_path, lines, unlabelled, teacher, data__val=None, train__teacher_confidence=0.8
    )
    result = train(config)
    assert taught(config) == sorted((f"new-{text}.png", text, str(teacher)) for text in KNOWN)
    held_out = len(packed(config).open()[1].rows)
    assert result.metrics["samples"] == held_out
    assert len(Reader(result.best_checkpoint).engine.seen.trained_on) == 40 - held_out + 5

    shutil.rmtree(teacher)  # A run resumes without it, and with its images in another place.
    moved = shutil.move(unlabelled, tmp_path / "moved")
    assert train(with_values(config, {"train.steps": 12, "data.unlabelled": moved})).step == 12
    draw("bab", 101).save(moved / "another.png")
    with pytest.raises(InputError, match="its data or its teacher has changed"):
        train(with_values(config, {"train.steps": 16, "data.unlabelled": moved}))
    assert len(taught(config)) == 5


def test_a_pretrained_teacher_is_adapted_in_a_run_of_its_own(
    cluster, tmp_path, unlabelled, request
):
    lines = write_lines(tmp_path / "few", ["abc", "cab", "1ab", "b1c"])
    space = {"data.augment": {"grid": ["none", "light"]}}
    config = student(
        tmp_path,
        lines,
        unlabelled,
        write_ppocr(tmp_path),
        train__teacher_confidence=0,
        tune__space=space,
    )
    result = tune(config)
    teacher = Reader(tmp_path / "runs/run-teacher")
    last, _ = latest_valid_checkpoint(Location.of(tmp_path / "runs/run-teacher"))
    assert last.config.model.name == "ppocr" and len(SeenImages.of(last).trained_on) == 4
    labels = taught(config, "search/teacher-labels")
    assert {model for *_, model in labels} == {"run-teacher"}
    read = teacher.read([unlabelled / name for name, *_ in labels])
    assert [label for _, label, _ in labels] == [prediction.text for prediction in read]
    assert len(Reader(result.best.best_checkpoint).engine.seen.trained_on) > 4

    # The winner trains further with the same teacher, and no other is trained for it.
    request.getfixturevalue("without_ray")
    _, _, best, *overrides = shlex.split(result.continue_command)
    further = load_config(best, overrides)
    train(further)
    assert [row[:2] for row in taught(further)] == [row[:2] for row in labels]
    assert [run.name for run in (tmp_path / "runs").glob("*-teacher")] == ["run-teacher"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train__teacher_confidence": 1}, "is sure of none of the 1 lines"),
        ({"model__tokenizer": "latex"}, "Only one of the teacher"),
        ({"data__root": "/nowhere"}, "No training sample is usable"),
    ],
)
@pytest.mark.usefixtures("without_ray")
def test_a_mistake_is_named_before_the_run_begins(tmp_path, lines, unlabelled, changes, message):
    config = student(tmp_path, lines, unlabelled / "blank.png", **changes)
    with pytest.raises(InputError, match=message):
        train(config)
    assert not (folder_of(config) / "run.json").exists()


def test_other_lines_of_a_validation_page_are_not_taught(tmp_path):
    for number in range(3):
        page = flat_page().point(lambda value, shade=number: max(value - shade, 0))
        page.save(tmp_path / f"{number}.png")
        half = LINES.replace("Gate 42 left", "")
        (tmp_path / f"{number}.xml").write_text(page_xml(half, f"{number}.png"))
    config = small_config(tmp_path / "runs", tmp_path, data__val=None)
    labelled = pack_splits(config, Location.of(tmp_path / ".packs"))
    train_split = labelled.open()[0]
    trained = [train_split.dataset.value("name", row) for row in train_split.rows]
    source, cache = SourceConfig(path=str(tmp_path)), Location.of(tmp_path / ".packs")
    dataset = Dataset([cached_pack(source, config.data, cache, unlabelled=True)])
    new = [dataset.value("name", row) for row in new_lines(dataset, labelled, 0).rows]
    assert len(trained) == 2 and new == [name.replace("#l0", "#l1") for name in trained]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["TOTAL 9.00"] * 50, "CASH DUE 5"),
        (["total 9.00"] * 50, "cash due 5"),
        (["漢字漢字"] * 50, "Cashdue5"),
        (["TOTAL 9.00"] * 50 + ["Total"], "Cash due 5"),
        (["TOTAL"] * 5, "Cash due 5"),
    ],
)
def test_a_convention_needs_many_labels_and_no_exception(labels, expected):
    assert follow(conventions_of(labels), "Cash due 5") == expected


def test_a_teacher_is_fine_tuned_as_the_recipe_says():
    recipe = load_config(ROOT / "experiments/finetune.yaml")
    assert FINE_TUNING.items() <= flatten(recipe.public()).items()


def test_a_teacher_without_images_is_refused():
    with pytest.raises(InputError, match=r"data\.unlabelled, which is not set"):
        load_config(None, ["train.teacher=ppocrv6-small"])
