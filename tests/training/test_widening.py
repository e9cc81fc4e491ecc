"""Labels that are too long for their frames."""

import pytest
from PIL import Image
from support import draw, fitting, folder_of, packed, small_config, write_lines
from support.tiny_pretrained import write_ppocr

from raytrain_ocr.runs.checkpoint import latest_valid_checkpoint
from raytrain_ocr.training import prepared_data
from raytrain_ocr.training.base_model import with_base
from raytrain_ocr.training.plan import make_plan


def loose_lines(folder, loose, tight):
    """A loose line is four times as high as its writing."""
    lines = write_lines(folder, ["abc1abc1" * 8] * loose + ["abc"] * tight)
    for number in range(loose):
        image = Image.new("L", (518, 80), 255 - number)
        image.paste(draw("abc1abc1" * 8), (0, 30))
        image.save(folder / f"images/{number}.png")
    return lines


def fine_tuning(folder, lines):
    base = {"train__init_from": str(write_ppocr(folder / "base")), "model__rehearsal": 0}
    return with_base(small_config(folder, lines, {"name": "auto"}, train__steps=2, **base))


@pytest.mark.parametrize(
    ("loose", "tight", "widen", "usable"), [(2, 0, 2, 2), (7, 93, 2, 100), (1, 39, 1, 39)]
)
def test_the_width_follows_from_the_labels(tmp_path, loose, tight, widen, usable):
    config = fine_tuning(tmp_path, loose_lines(tmp_path, loose, tight))
    plan = make_plan(config, packed(config))
    assert (plan.model_config.image.widen, len(plan.data.audit.usable)) == (widen, usable)


def test_a_run_stores_its_width_and_resumes_with_it(tmp_path, monkeypatch):
    config = fine_tuning(tmp_path, loose_lines(tmp_path, 2, 2))
    list(fitting(config))
    saved, _ = latest_valid_checkpoint(folder_of(config))
    assert saved.config.model.image.widen == 2
    monkeypatch.setattr(prepared_data, "widened", lambda model, _: model.image)
    assert make_plan(config, packed(config), saved).data.image.widen == 2
