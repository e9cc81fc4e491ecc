"""Each sample is trained on, or is named with the reason why not."""

import pytest
from support import SMALL_VIT, draw, fitting, packed, small_config, write_lines
from support.labels import dictionary, plan_of, vertical

from raytrain_ocr import InputError, Reader, check_data, load_config
from raytrain_ocr.config import DataConfig, with_values
from raytrain_ocr.data.audit import audit
from raytrain_ocr.data.storage.dataset import Dataset
from raytrain_ocr.data.storage.packing import pack_into
from raytrain_ocr.files.location import Location
from raytrain_ocr.text.vocab import Vocabulary
from raytrain_ocr.training.plan import make_plan


def test_the_audit_counts_and_names_every_problem(tmp_path):
    # 16 frames: eight equal letters need 15, one more letter just fits, and nine need 17.
    labels = ["aaaaaaaab", "aaaaaaaaa", "", "ab?", "?!?", "a", "b", "ab"]
    lines = write_lines(tmp_path, labels)
    (tmp_path / "images/5.png").unlink()
    (tmp_path / "images/6.png").write_bytes(b"")
    config = small_config(tmp_path, lines, data__dictionary=dictionary(tmp_path, "a\nb"))
    found = check_data(str(lines), config)
    assert (found.samples, found.usable, found.alphabet) == (8, 2, list("!?ab"))
    assert found.problems == {
        "label_too_long": 1, "empty_label": 1, "unknown_character": 2, "unreadable_image": 2,
        "in_both_splits": 6,
    }  # fmt: skip
    for part in [
        "labels.txt, line 2 (images/1.png): CTC needs 17 frames for it and has 16",
        "model.image.sizes",
        "'?' ×3, '!' ×1",
        f"is missing (tried {tmp_path}/images/5.png)",
        "6 validation images are in the training data too",
    ]:
        assert part in found.text

    with pytest.raises(InputError, match=r"(?s)Over 5% .* data\.root.*line 6"):
        plan_of(config)
    tolerant = with_values(config, {"data.max_unreadable": 0.75})
    assert "2 samples to train on and 8 to validate" in plan_of(tolerant).notes[0]
    list(fitting(tolerant))
    scores = Reader(tmp_path / "run").evaluate(lines)
    assert (scores["samples"], scores["unreadable"]) == (8, 2)
    assert scores["accuracy"] <= 4 / 8


def test_a_label_exactly_at_the_limit_is_fine_and_nothing_usable_is_refused(tmp_path):
    lines = write_lines(tmp_path, ["a" * 12, "a" * 13])
    config = small_config(tmp_path, lines, SMALL_VIT, data__max_unreadable=0.5)
    assert "raise model.max_tokens from 12" in plan_of(config).notes[1]
    assert list(fitting(config))[-1].status == "finished"
    with pytest.raises(InputError, match="No training sample is usable"):
        plan_of(with_values(config, {"model.max_tokens": 11}))


def test_an_entity_left_in_a_label_is_a_doubt(tmp_path):
    texts = ["a &amp; b", "it&#39;s", "R&D; b", "a & b;"]
    for number in range(len(texts)):
        draw(str(number)).save(tmp_path / f"{number}.png")
    (tmp_path / "a.txt").write_text("".join(f"{n}.png\t{t}\n" for n, t in enumerate(texts)))
    pack = pack_into(str(tmp_path / "a.txt"), DataConfig(), Location.of(tmp_path / "pack"))
    vocab, image = Vocabulary(tuple(sorted({*"".join(texts)}))), load_config({}).model.image
    found = audit(Dataset([pack]).whole(), vocab, image, lambda ids, canvas: None)
    assert (found.doubts, len(found.usable)) == ({"escaped_label": 2}, 4)
    assert "not as '&'" in found.cases["escaped_label"][0]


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
    found = check_data(str(lines), small_config(tmp_path, lines))
    assert (found.usable, len(found.cases["empty_label"])) == (1, 31)
    assert "line 32 (images/31.png): '\\u200b' leaves no ink" in found.cases["empty_label"][-1]
    assert "and 11 more" in found.text


def test_an_image_with_two_labels_is_named(tmp_path):
    lines = write_lines(tmp_path, ["ab", "c1", "a2"])
    lines.write_text(lines.read_text() + "images/0.png\tba\nimages/1.png\tc1 \n")
    config = small_config(tmp_path, lines)
    notes = "\n".join(make_plan(config, packed(config)).notes)
    assert "line 1 (images/0.png): 'ab' here, and 'ba' elsewhere" in notes
    assert "line 4 (images/0.png): 'ba' here, and 'ab' elsewhere" in notes
    assert "images/1.png):" not in notes


def test_vertical_lines_that_are_not_turned_are_named_with_the_setting(tmp_path):
    lines = vertical(tmp_path, ["abc", "abc12abc12"])
    found = check_data(str(lines), small_config(tmp_path, lines, model__image__rotate_tall=None))
    assert found.text.count("set model.image.rotate_tall=1.5") == 2
    assert "widen" not in found.text
    assert (found.problems["label_too_long"], found.doubts) == (1, {"vertical_line": 1})
