"""Labels beside the images, in their names, or in the line of their number."""

import logging

import pytest
from support.label_files import saved
from support.label_rows import CLEAN, IMAGES, read_back, usable, with_images
from support.pages import samples

from raytrain_ocr import InputError


def test_the_formulas_of_one_split_label_no_other(tmp_path):
    file = saved(with_images(tmp_path, "images_train/0.png"), "val.formulas.txt", "x ^ 2\n")
    with pytest.raises(InputError, match=r"Set data\.root .* images_train"):
        samples(file)


@pytest.mark.parametrize(
    ("image", "text"), [("png", "gt.txt"), ("nrm.png", "gt.txt"), ("png", "txt")]
)
def test_pairs(tmp_path, image, text):
    for number, (content, label) in enumerate(CLEAN):
        (tmp_path / f"v1.{number}.{image}").write_bytes(content)
        saved(tmp_path, f"v1.{number}.{text}", f"\ufeff{label}\r\n")
    assert read_back(tmp_path) == CLEAN


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["11_Lube_454.png", "12_3RD_5.png"], ["Lube", "3RD"]),
        (["a_b c_7.png", "b_2.png", "漢_1.PNG"], ["a_b c", "b", "漢"]),
        (["invoice_0.png", "receipt_1.png"], ["invoice", "receipt"]),
    ],
)
def test_names_are_labels_only_with_the_setting(tmp_path, names, labels):
    for name in names:
        (tmp_path / name).write_bytes(IMAGES[0])
    with pytest.raises(InputError, match=rf"shows '{labels[0]}', set data\.format=names"):
        read_back(tmp_path)
    assert [label for _, label in read_back(tmp_path, format="names")] == labels


def test_blank_lines_keep_their_number_and_an_image_with_no_line_is_named(tmp_path):
    (tmp_path / "train").mkdir()
    for number in (0, 1, 3):
        (tmp_path / f"train/{number:07d}.png").write_bytes(IMAGES[number])
    file = saved(tmp_path, "math.txt", "a , b\r\n\r\nother split\r\nc ^ 2\r\n")
    assert read_back(file) == [(IMAGES[0], "a , b"), (IMAGES[1], ""), (IMAGES[3], "c ^ 2")]
    (tmp_path / "train/0000004.png").write_bytes(IMAGES[4])
    with pytest.raises(InputError, match=r"0000004\.png has no line"):
        read_back(file)


def test_files_and_lines_that_make_no_sample_are_named(tmp_path, caplog):
    caplog.set_level(logging.INFO, "raytrain_ocr")
    with_images(tmp_path / "a", "cat_1.png", "dog_2.jfif", "elk_3.jp", ".com_4.png", "._cat_1.png")
    assert usable(tmp_path / "a", format="names") == ["cat", "dog"]
    assert "2, such as '.com_4.png', 'elk_3.jp'." in caplog.text
    with_images(tmp_path / "b", "0.png", "2.png")
    assert usable(saved(tmp_path / "b", "math.txt", "x\ny\nz\n")) == ["x", "z"]
    assert "1, such as line 2." in caplog.text


def test_the_advice_for_ambiguous_names_works(tmp_path):
    with_images(tmp_path, "0_4071.png", "1_18.png")
    with pytest.raises(InputError, match=r"'0', set data.format=names.*'4071', set .*=id_text"):
        usable(tmp_path)
    assert usable(tmp_path, format="names") == ["0", "1"]
    assert usable(tmp_path, format="id_text") == ["4071", "18"]
    with pytest.raises(InputError, match=r"unlike the rest, such as 'logo\.png'"):
        usable(with_images(tmp_path, "logo.png"))
