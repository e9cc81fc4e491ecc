"""A page is decoded once, in the frame and the orientation that its annotations mean."""

import numpy as np
import pytest
from PIL import Image
from support import encoded
from support.markup import OTHER_PAGE, TWO_FRAMES, alto_of, hocr
from support.pages import (
    BOXES,
    PAGE,
    SIZE,
    TEXTS,
    assert_both_lines,
    box_rows,
    corners,
    crop,
    label_txt,
    likeness,
    page_xml,
    rows,
    samples,
    text_line,
)

from raytrain_ocr import InputError
from raytrain_ocr.config.schema import DataConfig
from raytrain_ocr.data import cutting
from raytrain_ocr.data.hold_out import hold_out
from raytrain_ocr.data.storage import scan as scanning
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.storage.packing import pack_into
from raytrain_ocr.files.location import Location


def test_each_frame_is_a_page_of_its_own(write):
    files = {f"alto/{n}.xml": alto_of("b.tif", n) for n in (1, 2)}
    folder = write(files | {"b.tif": TWO_FRAMES, "b.hocr": hocr("", "")})
    for found in (rows(folder / "alto"), rows(folder / "b.hocr")):
        assert crop(found[0]).tobytes() == OTHER_PAGE.crop(BOXES[0]).tobytes()
        assert_both_lines(found[2:])
        assert len({row["name"] for row in found}) == 4
        assert found[0]["page"] != found[2]["page"]
    write({"b.tif": PAGE})
    for source in ("alto", "b.hocr"):
        with pytest.raises(InputError, match=r"annotate .*b.tif"):
            samples(folder / source)


@pytest.mark.parametrize(
    ("document", "fault"),
    [(page_xml(image="b.tif"), "do not say which"), (alto_of("b.tif", 3), "name page 3")],
    ids=["none", "absent"],
)
def test_a_frame_is_not_guessed(write, document, fault):
    found = rows(write({"a.xml": document, "b.tif": TWO_FRAMES}))
    assert f"has 2 frames, and the annotations {fault}" in found[0]["fault"]


def test_a_dark_page_is_scaled_as_a_whole(write):
    dark = Image.fromarray(np.uint16(PAGE) * 16)
    lines = text_line("blank", "a", corners(0, 300, 99, 330))
    folder = write({"p.xml": page_xml(), "q.xml": page_xml(lines), "p.png": dark})
    assert_both_lines(rows(folder / "p.xml"))
    assert crop(rows(folder / "q.xml")[0]).getextrema() == (255, 255)


def test_exif_rotation_applies_unless_the_declared_size_ignores_it(write):
    exif = Image.Exif()
    exif[274] = 6
    sideways = encoded(PAGE.transpose(Image.ROTATE_90), exif=exif)
    folder = write({"p.png": sideways, "p.xml": page_xml(), "p.txt": box_rows()})
    assert_both_lines(rows(folder / "p.xml"))
    assert_both_lines(rows(folder / "p.txt"))
    assert_both_lines(rows(write({"p.png": encoded(PAGE, exif=exif)}) / "p.xml"))


@pytest.mark.parametrize("mode", ["1", "P", "RGBA", "CMYK", "I;16"])
def test_a_page_of_any_mode_gives_the_same_lines(write, mode):
    page = Image.fromarray(np.uint16(PAGE) * 257) if mode == "I;16" else PAGE.convert(mode)
    assert likeness(crop(rows(write({"p.xml": page_xml(), "p.tif": page}))[0]), TEXTS[0]) > 0.9


def test_a_damaged_or_excessive_page_makes_its_lines_unreadable(write, monkeypatch):
    folder = write({"p.xml": page_xml(), "p.png": encoded(PAGE)[:500]})
    assert ["damaged" in row["fault"] for row in rows(folder)] == [True, True]
    monkeypatch.setattr(cutting, "_SMALL_PAGE_PIXELS", 0)
    write({"p.xml": page_xml(text_line("l", "a", corners(0, 0, *SIZE)) * 9), "p.png": PAGE})
    assert sum("cover its page" in str(row["fault"]) for row in rows(folder)) == 4
    monkeypatch.setattr(cutting, "MAX_PAGE_PIXELS", 1000)
    assert "limit of 1,000 pixels" in rows(folder)[0]["fault"]


def test_a_scan_of_70_megapixels_is_read(write):
    page = Image.new("1", (7016, 9921), 1)
    assert crop(rows(write({"p.txt": box_rows(), "p.png": page}))[0]).size == (240, 50)


def test_a_page_is_decoded_once_however_many_lines_it_has(write, monkeypatch):
    many = [{"transcription": "a", "points": corners(0, 0, 9, 9)}] * (2 * scanning.CHUNK)
    listed = label_txt("p.png", many) + label_txt("q.png") + label_txt("p.png")
    folder = write({"Label.txt": listed, "p.png": PAGE, "q.png": PAGE})
    sizes, real_open = [], Image.open

    def counting_open(*arguments, **options):
        sizes.append((image := real_open(*arguments, **options)).size)
        return image

    monkeypatch.setattr(Image, "open", counting_open)
    assert len({row["name"] for row in rows(folder)}) == len(many) + 4
    assert sizes.count(SIZE) == 2


@pytest.mark.slow
def test_whole_pages_are_held_out(write, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (40, 260, 550), np.uint8)
    folder = write({f"{n}.bmp": Image.fromarray(pixels) for n, pixels in enumerate(noise)})
    write({f"{n}.txt": box_rows() for n in range(40)})
    dataset = Dataset([pack_into(str(folder), DataConfig(), Location.of(tmp_path / "pack"))])
    pages = np.array([name.split("#")[0] for name in dataset.texts("name").to_pylist()])
    held_out = hold_out(dataset)
    assert held_out.any() and not set(pages[held_out]) & set(pages[~held_out])


@pytest.mark.parametrize("long_page", [0, 1])  # One of the two has the lower hash.
def test_the_page_with_most_of_the_lines_is_trained_on(write, tmp_path, long_page):
    noise = np.random.default_rng(0).integers(0, 256, (2, 260, 550), np.uint8)
    folder = write({f"{n}.bmp": Image.fromarray(pixels) for n, pixels in enumerate(noise)})
    write({f"{long_page}.txt": box_rows(), f"{1 - long_page}.txt": box_rows().splitlines()[0]})
    dataset = Dataset([pack_into(str(folder), DataConfig(), Location.of(tmp_path / "pack"))])
    held_out = dataset.texts("name").filter(hold_out(dataset))
    assert held_out.to_pylist() == [f"{1 - long_page}.bmp#1"]
