"""Contact sheets and their captions."""

import numpy as np
from PIL import Image
from support import small_config

from raytrain_ocr import preview_data
from raytrain_ocr.data.preview import GAP, WIDTH, contact_sheet
from raytrain_ocr.data.synth import fonts
from raytrain_ocr.data.synth.fonts import BUNDLED

ARABIC, HEBREW = "رقم", "מחיר"


def test_the_preview_shows_the_augmented_canvas(tmp_path, lines):
    def sheet(augment):
        config = small_config(tmp_path, lines, data__augment=augment)
        preview_data(str(lines), config, tmp_path / "sheet.png", 30)
        return np.asarray(Image.open(tmp_path / "sheet.png"))

    plain, augmented = sheet("none"), sheet("strong")
    assert plain.shape == augmented.shape
    assert 0.02 < (plain != augmented).mean() < 0.5


def caption_ink(*captions):
    """Returns whether each pixel of the last caption of a sheet is dark."""
    wide = np.full((1, WIDTH - 2 * GAP, 1), 255, np.uint8)
    sheet = np.asarray(contact_sheet([(wide, text) for text in captions]).convert("L"))
    return sheet[-32:] < 170


def test_a_caption_is_joined_and_runs_from_the_right():
    ink = caption_ink("سسسسسس ااا")
    columns = np.flatnonzero(ink.any(0))
    strokes = np.split(columns, np.flatnonzero(np.diff(columns) > 1) + 1)
    assert [len(stroke) > 40 for stroke in strokes] == [False, False, False, True]


def test_a_latin_word_in_a_caption_is_where_the_image_has_it():
    latin = caption_ink("WWW")[:, :50]
    assert (caption_ink(ARABIC * 3, f"{ARABIC} WWW")[:, :50] == latin).all()
    assert (caption_ink(ARABIC * 3, f"WWW {ARABIC}")[:, :50] != latin).any()


def test_a_caption_takes_a_font_of_the_machine_or_says_that_none_fits(monkeypatch, caplog):
    files_in, installed = fonts.files_in, []
    monkeypatch.setattr(fonts, "files_in", lambda p: installed if p == "system" else files_in(p))
    assert (caption_ink("の") == caption_ink(r"\u306e")).all()
    assert "No font on this machine has の" in caplog.text
    installed.append(BUNDLED / "STIXGeneral.ttf")
    assert 5 < caption_ink("の").any(0).sum() < 16
