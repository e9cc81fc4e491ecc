"""Each sample is trained on, held out or named."""

import re
from collections import Counter
from itertools import product

import pytest
from support import draw, fitting, packed, small_config, write_lines

from raytrain_ocr import InputError
from raytrain_ocr.cli.data_inspection import check_data
from raytrain_ocr.config import with_values
from raytrain_ocr.data.splits import save_dataset
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.files.location import Location
from raytrain_ocr.training.plan import make_plan


def test_only_real_lines_are_held_out(tmp_path, lines):
    data = {"train": [str(lines), "synthetic"], "val": None, "synthetic_style": "plain"}
    config = small_config(tmp_path, lines, data=data, data__synthetic_samples=200)
    dataset, rows = packed(config).open()[1]
    assert len(rows)
    assert all(dataset.origin(row).startswith(str(lines)) for row in rows)


def test_synthetic_lines_are_known_after_they_were_written_out(tmp_path, lines):
    config = small_config(
        tmp_path, lines, data={"val": None, "synthetic_style": "plain", "synthetic_samples": 200}
    )
    written = str(tmp_path / "written")
    save_dataset("synthetic", config, Location.of(written))
    for sources, held_out in ([lines, written], lines), ([written], written):
        dataset, rows = packed(with_values(config, {"data.train": [*map(str, sources)]})).open()[1]
        assert {re.split(r",| \(", dataset.origin(row))[0] for row in rows} == {str(held_out)}


@pytest.mark.parametrize("views", [".png .jpg", ".png .bin.png", ".bin.png .dewarp.bin.png"])
def test_views_may_have_any_suffixes(tmp_path, views):
    rows = []
    for number, (shade, view) in product(range(100), enumerate(views.split())):
        draw(str(number), shade).save(tmp_path / f"book.p1.{number}{view}")
        rows.append(f"book.p1.{number}{view}\t{number}\n")
    (tmp_path / "labels.txt").write_text("".join(rows))
    config = small_config(tmp_path, tmp_path / "labels.txt", data__val=None)
    dataset, held_out = packed(config).open()[1]
    assert set(Counter(dataset.value("label", row) for row in held_out).values()) == {2}


def test_views_of_one_line_and_their_copies_stay_on_one_side(tmp_path):
    for number in range(200):
        (tmp_path / f"{number}.gt.txt").write_text(str(number % 100))
        # The lines n and n + 100 share one view, so all four images belong together.
        draw(str(number % 100)).save(tmp_path / f"{number}.bin.png")
        draw(str(number % 100), shade=1 + number // 100).save(tmp_path / f"{number}.nrm.png")
    config = small_config(tmp_path / ".runs", tmp_path, data__val=None)
    train, val = (
        {split.dataset.value("label", r) for r in split.rows} for split in packed(config).open()
    )
    assert len(val) == 20
    assert not train & val


@pytest.mark.parametrize("label", ["abc12" * 9, "", "?"])
def test_one_limit_covers_every_reason_and_its_advice_works(tmp_path, label):
    (tmp_path / "entries.txt").write_text("a\nb\nc\n1\n2")
    lines = write_lines(tmp_path, ["ab", "c1", *[label] * 5])
    config = small_config(tmp_path, lines, data__dictionary=str(tmp_path / "entries.txt"))
    with pytest.raises(InputError, match=r"(?s)Over 5% .*max_unreadable=0\.72\..*line 3"):
        make_plan(config, packed(config))
    list(fitting(with_values(config, {"data.max_unreadable": 0.72})))
    # A run that has begun goes on, as one from before this limit must.
    *_, last = fitting(with_values(config, {"train.steps": 9}))
    assert (last.status, last.step) == ("finished", 9)


def test_data_check_names_every_sample_that_is_left_out(tmp_path):
    lines = write_lines(tmp_path, ["a", *[""] * 30, "\u200b"])
    found, words = check_data(str(lines), small_config(tmp_path, lines))
    assert (found["usable"], len(found["cases"]["empty_label"])) == (1, 31)
    assert "line 32 (images/31.png): '\\u200b' leaves no ink" in found["cases"]["empty_label"][-1]
    assert "and 11 more" in words


def test_an_image_with_two_labels_is_named(tmp_path):
    lines = write_lines(tmp_path, ["ab", "c1", "a2"])
    lines.write_text(lines.read_text() + "images/0.png\tba\nimages/1.png\tc1 \n")
    config = small_config(tmp_path, lines)
    notes = "\n".join(make_plan(config, packed(config)).notes)
    assert "line 1 (images/0.png): 'ab' here, and 'ba' elsewhere" in notes
    assert "line 4 (images/0.png): 'ba' here, and 'ab' elsewhere" in notes
    assert "images/1.png):" not in notes


def test_text_without_ink_is_named_and_never_rendered(tmp_path, caplog):
    (tmp_path / "corpus.txt").write_text("a\n\u200b\nb \u200b\n", "utf-8")
    data = {
        "train": "synthetic",
        "val": None,
        "synthetic_samples": 60,
        "synthetic_fonts": "bundled",
    }
    config = small_config(tmp_path, "", data=data, data__corpus=str(tmp_path / "corpus.txt"))
    assert all(label.strip(" \u200b") for label in Dataset(packed(config).train).labels())
    assert caplog.text.count("corpus.txt, line 2") == 1
