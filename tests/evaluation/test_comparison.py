"""`compare`: its scores, its verdict and its page."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy import stats
from support import STORED, draw, write_lines
from support.command_line import run

from raytrain_ocr import InputError, Reader, compare
from raytrain_ocr.data.splits import open_dataset
from raytrain_ocr.data.trained_on import SeenImages
from raytrain_ocr.evaluation.pairing import groups_of

CHECKPOINT, VIT, EXPORT = STORED / "v1/runs/svtr", STORED / "v1/runs/vit", STORED / "v3/svtr.onnx"
TEXTS = ["abc", "c1", "21a", "bb", "a2c1"]  # What they have learned.
SCRIPT = "<script>document.title='run'</script><img src=x>"


def reading(changes):
    """The export, made to read some of TEXTS as other texts."""
    reader = Reader(EXPORT)
    decode = reader.engine.decoder
    reader.engine.decoder = lambda *arguments: [
        line._replace(text=changes.get(line.text, line.text)) for line in decode(*arguments)
    ]
    return reader


@pytest.fixture
def labels(tmp_path):
    """Forty different images, eight of each text."""
    return write_lines(tmp_path, TEXTS * 8)


def relabel(labels, **new):
    labels.write_text(re.sub(r"\t(.*)", lambda m: f"\t{new.get(m[1], m[1])}", labels.read_text()))


def test_the_scores_are_those_of_eval(labels):
    relabel(labels, bb="B b", c1="é1")
    (labels.parent / "images/0.png").write_bytes(b"")
    moved = labels.parent / "elsewhere/labels.txt"
    moved.parent.mkdir()
    options = [labels.rename(moved), f"data.root={labels.parent}", "--protocol=openocr", "--json"]
    printed = run("compare", VIT, EXPORT, *options, "--metric", "cer")
    found = json.loads(printed.stdout)
    alone = [json.loads(run("eval", model, *options).stdout) for model in (VIT, EXPORT)]
    assert found["evaluations"] == alone
    assert (found["scores"], alone[0]["unreadable"]) == ([own["cer"] for own in alone], 1)
    for name, test in found["metrics"].items():
        assert test["scores"] == pytest.approx([own[name] for own in alone])
    assert printed.stderr.count("unreadable") == 1


@pytest.mark.slow
def test_a_real_difference_and_one_by_chance(labels):
    first, second = reading({"abc": "ab", "c1": "x"}), reading({"c1": "y"})
    found, swapped = compare(first, second, labels), compare(second, first, labels)
    assert (found.scores, found.differing, found.only_right) == ([0.6, 0.8], 16, [0, 8])
    assert found.p_value == pytest.approx(stats.binomtest(0, 8).pvalue)
    assert found.verdict.startswith("The second model is better. Its accuracy is 20.0 points high")
    assert "from fewer than 8 pages" in found.notes[0]
    assert swapped.verdict.startswith("The first model is better")
    for name, test in found.metrics.items():
        assert test.interval[0] < test.difference < test.interval[1]
        assert test.difference == test.scores[1] - test.scores[0]
        assert swapped.metrics[name].p_value == pytest.approx(test.p_value)
    assert found.metrics["cer"].difference == pytest.approx(-8 / 112)
    assert {test.better for test in found.metrics.values()} == {1}

    tied = compare(reading({"abc": "ab"}), second, labels)
    assert (tied.better, tied.p_value, tied.differing, tied.notes) == (None, 1, 16, [])
    assert "no real difference in accuracy" in tied.verdict
    assert f"less than about {100 * tied.interval[1]:.1f} points" in tied.verdict


def test_copies_and_pages_count_once(labels):
    first, second = reading({"abc": "ab"}), reading({})
    copies = labels.with_name("copies.txt")
    copies.write_text("".join(labels.read_text().splitlines(keepends=True)[:10] * 20))
    found = compare(first, second, copies)
    assert (found.groups, found.only_right, found.p_value) == (10, [0, 40], pytest.approx(0.5))
    by_tens = compare(first, second, labels, page_pattern=r"/(\d?)\d\.")
    assert (by_tens.groups, by_tens.better) == (4, None)
    assert "at least 6 pages or images, and it has 4" in by_tens.verdict


def test_a_gain_within_one_run_of_crops_is_not_real_unless_they_are_unrelated(tmp_path):
    labels = write_lines(tmp_path, ["abc"] * 10 + TEXTS[1:] * 10)
    first, second = reading({"abc": "ab"}), reading({})
    found = compare(first, second, labels)
    assert (found.only_right, found.better, found.p_value_without_runs < 0.01) == (
        [0, 10],
        None,
        True,
    )
    assert "--page-pattern" in found.notes[0]
    assert compare(first, second, labels, page_pattern=".+").better == 1
    low, high = found.evaluations[0]["intervals"]["accuracy"]
    assert low < 0.6 and high > 0.95  # Those of 50 independent lines are 0.67 and 0.89.


def test_the_verdict_names_a_gain_within_lines_that_stay_wrong(labels):
    first, second = (reading({text: text + more for text in TEXTS}) for more in ("xx", "x"))
    found = compare(first, second, labels)
    assert (found.scores, found.better) == ([0, 0], None)
    assert "But by cer, the second model is better. Its cer is 35.7 points lower" in found.verdict


def test_each_side_is_named_with_its_overrides(labels):
    report = labels.with_name("report.html")
    options = ["--second", "model.beam=2", "--report", report]
    printed = run("compare", EXPORT, EXPORT, labels, *options).stdout
    assert f"First:   {EXPORT}\nSecond:  {EXPORT} model.beam=2\n" in printed
    assert f"{EXPORT} model.beam=2<" in report.read_text()


def test_annotated_pages_are_groups_and_a_common_heading_does_not_join_them(tmp_path):
    for number in range(3):
        sheet = Image.new("L", (60, 60), 255)
        for row, shade in enumerate([0, 1 + number, 11 + number]):
            sheet.paste(draw("abc", shade), (0, 20 * row))
        sheet.save(tmp_path / f"{number}.png")
        boxes = (f"0,{y},30,{y},30,{y + 14},0,{y + 14},abc\n" for y in (0, 20, 40))
        (tmp_path / f"{number}.txt").write_text("".join(boxes))
    with open_dataset(str(tmp_path), Reader(EXPORT).config) as dataset:
        assert groups_of(dataset.whole()).numbers.tolist() == [0, 0, 0, 0, 3, 3, 0, 6, 6]
        assert groups_of(dataset.whole(), ".+").numbers.tolist() == [0, 1, 2, 0, 4, 5, 0, 7, 8]


@pytest.mark.parametrize(
    ("rule", "label", "read"),
    [({"normalize": True}, "b\u00a0b", "b b"), ({"tokenizer": "latex"}, "b ^ b", "b^b")],
)
def test_the_same_predictions_do_not_differ_because_the_rules_do(labels, rule, label, read):
    relabel(labels, bb=label)
    strict, lenient = reading({"bb": read}), reading({"bb": read})
    strict.vocab = strict.engine.vocab = replace(strict.vocab, normalize=False)
    lenient.vocab = lenient.engine.vocab = replace(strict.vocab, **rule)
    found = compare(strict, lenient, labels)
    assert [own["accuracy"] for own in found.evaluations] == [0.8, 1]
    assert (found.scores, found.differing, found.better) == ([1, 1], 0, None)
    assert "differ from those of `eval`" in found.notes[0]


def test_rows_in_memory_are_compared_with_progress_over_both_models():
    rows, told = [(draw(text, shade), text) for shade in range(8) for text in TEXTS], []
    found = compare(reading({"abc": "ab"}), EXPORT, rows, watch=lambda *n: told.append(n))
    assert (found.scores, found.better) == ([0.8, 1], 1)
    assert told == [(done, 80) for done in range(1, 81)]


def test_formulas_are_also_compared_by_how_they_render(labels):
    relabel(labels, abc="x_{i}^{2}")
    first, second = reading({"abc": "x_2^i"}), reading({"abc": "x^2_i"})
    for engine in (first.engine, second.engine):
        engine.vocab = replace(engine.vocab, tokenizer="latex")
    report = labels.with_name("report.html")
    found = compare(first, second, labels, metric="same_rendering", report=report)
    assert (found.scores, found.better) == ([0.8, 1], 1)
    assert found.metrics["accuracy"].scores == [0.8, 0.8]
    assert "<td>same_rendering</td>" in report.read_text()
    second.evaluate(labels, report=(own := labels.with_name("eval.html")))
    assert "Render the same<b>100.0%</b>" in own.read_text()


def test_lines_that_a_model_trained_on_are_also_left_out(labels):
    second = reading({})
    with open_dataset(str(labels), second.config) as dataset:
        second.engine.seen = SeenImages(np.sort(dataset.column("fingerprint")[:30]))
    found = compare(reading({"abc": "ab"}), second, labels)
    rest = found.without_trained_on
    assert (found.better, rest.better, rest.samples, rest.scores) == (1, None, 10, [0.8, 1])
    assert "second model has trained on 30 of the lines" in found.notes[0]


def test_the_two_sides_may_decode_differently(labels):
    (words := labels.with_name("words.txt")).write_text("abc\nc1\n21a\na2c1\n")
    printed = run("compare", EXPORT, EXPORT, labels, "--second", f"data.lexicon={words}").stdout
    assert "The first model is better" in printed
    assert re.search(r"accuracy +100.0% +80.0% +-20.0 ", printed)


def test_the_page_in_a_browser(labels, page):
    relabel(labels, bb=SCRIPT)
    report = labels.with_name("report.html")
    first, second = reading({"abc": "axc", "bb": SCRIPT[1:]}), reading({"c1": ""})
    found = compare(first, second, labels, report=report)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report.as_uri())

    def texts(selector):
        return page.locator(selector).all_inner_texts()

    assert (requests, page.locator("script").count()) == ([report.as_uri()], 0)
    assert (texts(".verdict"), texts(".card b")) == ([found.verdict], ["16", "8", "8", "8"])
    assert texts("#second code")[:3] == ["abc", "axc", "abc"]
    assert texts("#second mark")[:2] == ["b", "x"]
    assert texts("#first code")[:3] == ["c1", "c1", ""]
    assert texts("#neither code")[:3] == [SCRIPT, SCRIPT[1:], "bb"]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 20)")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_page_is_bounded_and_replaces_only_its_own_kind(tmp_path):
    labels, report = write_lines(tmp_path, ["abc"] * 60), tmp_path / "report.html"
    for _ in range(2):
        compare(reading({"abc": "ab"}), EXPORT, labels, report=report)
    assert report.read_text().count("<img") == 40
    Reader(EXPORT).evaluate(labels, report=(other := tmp_path / "eval.html"))
    with pytest.raises(InputError, match="exists already"):
        compare(EXPORT, EXPORT, labels, report=other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--metric", "wer"], "Use one of accuracy, cer"),
        (["--metric", "same_rendering"], "is for models of formulas"),
        (["--page-pattern", "("], "not a regular expression"),
        (["--page-pattern", "page"], "is not in"),
        (["--second", "data.encoding=gbk"], "give data.encoding to both"),
    ],
)
def test_a_mistake_is_named(labels, options, message):
    assert message in run("compare", EXPORT, EXPORT, labels, *options, status=2).stderr
