"""The review page, in real Chromium."""

import json
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect
from support import draw, encoded, fitting, folder_of, small_config, write_lines

from raytrain_ocr import InputError, Reader
from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.formats import open_source, read_samples
from raytrain_ocr.labelling.review import REVIEW_PAGE, ReviewLine, render_review
from raytrain_ocr.location import Location
from raytrain_ocr.outputs import check_file
from raytrain_ocr.unicode_text import line_direction

CROP = encoded(draw("abc"))
HOSTILE = [
    "</script><script>document.title='run'</script>",
    "<!--<script>",
    "<img src=x onerror=alert(1)>&amp;",
    "=1+1",
    "007",
    "a\u2028b",
    "  two  spaces ",
    "no\u00a0break",
    "\"'\\n{{ 7 * 7 }}",
    "null",
]
MARKED = """name => [...CSS.highlights.get(name)].map(marked => {
    const range = new Range();
    range.setStart(marked.startContainer, marked.startOffset);
    range.setEnd(marked.endContainer, marked.endOffset);
    return range.toString();
})"""


def line(text, number=0, **fields):
    return ReviewLine(f"/images/{number}.png", text, number, **{"labelled_by": "base"} | fields)


def numbered(*texts):
    return [line(text, number) for number, text in enumerate(texts)]


def write_page(file, lines, direction="ltr", images=None):
    pairs = zip(lines, images or [CROP] * len(lines), strict=True)
    file.write_text(render_review("Review", "Lines", pairs, direction), encoding="utf-8")
    return file


def visit(page, file):
    page.goto(file.as_uri())
    expect(page.locator(".current .text")).to_be_focused(timeout=60_000)
    return page


@pytest.fixture
def show(page, tmp_path):
    """Opens a page of the given lines. An error in its script fails the test."""
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    yield lambda *lines, **options: visit(
        page, write_page(tmp_path / "review.html", *lines, **options)
    )
    assert not errors


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def retype(page, text):
    press(page, "Control+a")
    page.keyboard.type(text)


def texts(page):
    return page.locator("main .text").all_text_contents()


def reviews(page):
    return page.locator(".line").evaluate_all("rows => rows.map(row => row.dataset.review)")


def position(page):
    return int(page.get_attribute(".current", "data-index"))


def marked(page, name="doubt"):
    page.wait_for_selector(".current img[src]")  # Marks appear together with the crop.
    return page.evaluate(MARKED, name)


def save(page, file):
    with page.expect_download() as started:
        press(page, "Control+s")
    assert started.value.suggested_filename == "reviewed.jsonl"
    started.value.save_as(file)
    return [json.loads(row) for row in file.read_text(encoding="utf-8").splitlines()]


def samples_of(file):
    return list(read_samples(open_source(SourceConfig(path=str(file)), DataConfig())))


def test_labels_are_corrected_reloaded_saved_and_trained_on(show, tmp_path):
    labels = write_lines(tmp_path, ["abc", "c1", "21a", "bb", "a2c1"])
    before = labels.read_bytes()
    images = [tmp_path / f"images/{number}.png" for number in range(5)]
    lines = [
        ReviewLine(str(image), text, 2**64 - 1 - number, 7, "base", doubts=[1])
        for number, (image, text) in enumerate(
            zip(images, ["aXc", "c1", "YY", "bb", "Z"], strict=True)
        )
    ]
    page = show(lines, images=[image.read_bytes() for image in images])
    press(page, "Tab", "b", "Enter", "Enter", "Alt+Enter", "ArrowDown")
    retype(page, "a2c1")
    page.reload()
    expect(page.locator("#progress")).to_have_text("4 of 5 lines done")
    expect(page.locator("#saved")).to_contain_text("not yet saved")
    assert (texts(page), position(page)) == (["abc", "c1", "YY", "bb", "a2c1"], 4)
    assert page.locator(".state").all_text_contents()[3] == "Model's text"

    saved = tmp_path / "reviewed.jsonl"
    records = save(page, saved)
    expect(page.locator("#saved")).to_have_text("Saved to a file")
    assert records[3] == lines[3].record()
    corrected = replace(lines[0], text="abc", labelled_by=None)
    assert records[0] == corrected.record() | {"review": "checked"}
    assert [
        (s.label, s.labelled_by, s.review.checked) for s in samples_of(saved) if not s.left_out
    ] == [
        ("abc", None, True),
        ("c1", None, True),
        ("bb", "base", False),
        ("a2c1", None, True),
    ]

    config = small_config(tmp_path / "runs", saved)
    list(fitting(config))
    assert set(Reader(str(folder_of(config))).vocab.tokens) == set("abc12")
    assert labels.read_bytes() == before


def test_edits_survive_a_killed_browser(chromium, tmp_path):
    file, profile = write_page(tmp_path / "review.html", numbered("a", "b")), tmp_path / "profile"
    page = visit(chromium(profile).pages[0], file)
    processes = [
        process
        for process in psutil.Process().children(recursive=True)
        if process.status() != psutil.STATUS_ZOMBIE and str(profile) in " ".join(process.cmdline())
    ]
    assert processes
    press(page, "Enter", "x", "y")
    page.evaluate("async () => { while (pendingWrites.size) await new Promise(setTimeout) }")
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=1)
    with chromium(profile) as browser:
        page = visit(browser.pages[0], file)
        assert (texts(page), reviews(page), position(page)) == (["a", "bxy"], ["checked"] * 2, 1)


def test_a_reload_keeps_edits_that_still_wait_for_the_disk(show):
    page = show(numbered("a"))
    page.evaluate(  # An endless transaction stands for a slow disk.
        """() => {
            const store = database.transaction("work", "readwrite").objectStore("work");
            (function wait() { store.count().onsuccess = wait })();
        }"""
    )
    press(page, "x", "y")
    for _ in range(2):
        page.reload()
        expect(page.locator("main .text")).to_have_text("axy")


def test_moving_restoring_and_jumping(show):
    page = show(numbered("a", "b", "c", "d"))
    press(page, "ArrowDown", "Enter", "x", "ArrowUp", "ArrowUp", "ArrowUp")
    assert (reviews(page), position(page)) == (["unchecked", "checked", "checked", "unchecked"], 0)
    press(page, "Tab")
    assert position(page) == 3
    press(page, "ArrowUp", "Escape")
    assert (texts(page)[2], reviews(page)[2]) == ("c", "unchecked")
    press(page, "Control+z")
    assert (texts(page)[2], reviews(page)[2]) == ("cx", "checked")
    press(page, "End", "Backspace")  # A slip of the finger does not pass a text as checked.
    assert reviews(page)[2] == "unchecked"
    page.keyboard.down("Enter")
    page.keyboard.down("Enter")  # The key repeats.
    assert reviews(page)[2:] == ["checked", "unchecked"]
    press(page, "Shift+Tab")
    expect(page.locator("header :focus")).to_have_count(1)


def test_a_suggestion_is_taken_by_key_or_mouse(show):
    page = show([line("c0at", n, labelled_by=None, suggestion="cats") for n in range(3)])
    assert (marked(page), marked(page, "difference")) == (["0"] * 3, ["s"] * 3)
    press(page, "Control+Enter")
    page.locator(".suggestion").nth(2).click()
    page.locator(".crop img").nth(1).click()
    page.get_by_role("button", name="illegible").click()
    assert texts(page) == ["cats", "c0at", "cats"]
    assert reviews(page) == ["checked", "illegible", "checked"]


def test_marks_cover_whole_characters_and_follow_edits(show):
    page = show([line("𠮷e\u0301 𝒳yy", doubts=[2, 3, 4, 6, 99])])
    assert marked(page) == ["e\u0301", " ", "𝒳", "y"]
    press(page, "Home", "a", "b")
    assert marked(page) == ["e\u0301", " ", "𝒳", "y"]
    press(page, "Tab", "E", "Tab", "Tab", "X")
    assert (texts(page), marked(page)) == (["ab𠮷E Xyy"], [" ", "y"])
    press(page, "Delete")  # Of two equal letters, the unmarked one goes.
    page.reload()
    assert marked(page) == [" ", "y"]
    press(page, "Enter")
    assert marked(page) == []


@pytest.mark.parametrize("direction", ["ltr", "rtl"])
def test_right_to_left_lines(show, direction):
    labels = ["مكتبة", "رقم 25", "PDF ملف", "שלום!", "25", "(abc)", "۱۲", "١٢"]
    page = show([line(text, n, doubts=[0]) for n, text in enumerate(labels)], direction=direction)
    editors = page.locator("main .text")
    directions = editors.evaluate_all("all => all.map(text => getComputedStyle(text).direction)")
    assert directions == [line_direction(text, direction) for text in labels]
    assert marked(page)[0] == "م"
    assert editors.first.evaluate("text => text.childNodes.length") == 1  # So letters stay joined.
    press(page, "Tab")
    page.keyboard.type("ل")
    editors.nth(4).click()
    retype(page, "رقم 7")
    expect(editors.nth(4)).to_have_css("direction", "rtl")
    with page.expect_download() as started:  # On an Arabic layout, the S key types a seen.
        editors.nth(4).dispatch_event("keydown", {"key": "س", "code": "KeyS", "ctrlKey": True})
    records = list(map(json.loads, started.value.path().read_bytes().splitlines()))
    assert (records[0]["text"], records[4]["text"]) == ("لكتبة", "رقم 7")


def test_labels_stay_text(page, show, tmp_path):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    lines = [
        line(text, n, origin=text, labelled_by=text, suggestion=text + "  !")
        for n, text in enumerate(HOSTILE)
    ]
    show(lines)
    saved = tmp_path / "reviewed.jsonl"
    assert (texts(page), page.title()) == (HOSTILE, "Review")
    assert save(page, saved) == [line.record() for line in lines]
    press(page, *["x", "Enter"] * len(lines))
    assert [record["text"] for record in save(page, saved)] == [text + "x" for text in HOSTILE]
    press(page, "PageUp", *["Control+Enter"] * len(lines))
    save(page, saved)
    assert [sample.label for sample in samples_of(saved)] == [text + "  !" for text in HOSTILE]
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [page.url]
    assert not page.locator("main .text").first.evaluate("text => text.spellcheck")
    page.evaluate(
        """document.body.append(Object.assign(
            document.createElement("script"), {text: "document.title = 'run'"}))"""
    )
    assert page.title() == "Review"


def test_composing_and_pasting(show):
    page = show(numbered("a", "b"))
    session = page.context.new_cdp_session(page)
    session.send("Input.imeSetComposition", {"text": "に", "selectionStart": 1, "selectionEnd": 1})
    session.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter"})
    session.send("Input.insertText", {"text": "日"})
    assert (texts(page), position(page)) == (["a日", "b"], 0)
    page.evaluate(
        """() => addEventListener("copy", event => {
            event.clipboardData.setData("text/plain", "one\\r\\ntwo\\n");
            event.clipboardData.setData("text/html", "<b>bold</b>");
            event.preventDefault();
        })"""
    )
    press(page, "Control+a", "Control+c", "Control+v", "Control+Shift+Enter")
    assert page.locator("main .text").first.inner_html() == "one two"


def test_an_empty_text_does_not_become_a_label(show, tmp_path):
    page = show(numbered("a", "b"))
    press(page, "Backspace", "Enter")
    expect(page.locator("#notice")).to_contain_text("cannot be empty")
    assert position(page) == 0
    records = save(page, tmp_path / "reviewed.jsonl")
    assert [record["review"] for record in records] == ["illegible", "unchecked"]
    expect(page.locator("#notice")).to_contain_text("1 empty line as illegible")


def test_tabs_share_a_review_and_reviews_do_not_mix(show, tmp_path):
    first = show(numbered("a", "b"))
    second = visit(first.context.new_page(), write_page(tmp_path / "copy.html", numbered("a", "b")))
    press(first, "x")
    press(second, "ArrowDown", "y")
    for page in (first, second):
        expect(page.locator("main .text")).to_have_text(["ax", "by"])
    assert texts(show(numbered("a", "c"))) == ["a", "c"]
    assert texts(show(numbered("a", "b"))) == ["ax", "by"]


@pytest.mark.parametrize("broken", ["IDBFactory.prototype.open", "IDBObjectStore.prototype.put"])
def test_without_storage_the_page_warns_and_still_saves(page, show, tmp_path, broken):
    page.add_init_script(f"{broken} = () => {{ throw new DOMException('refused') }}")
    show(numbered("a"))
    press(page, "x")
    expect(page.locator("#storage")).to_be_visible()
    assert save(page, tmp_path / "reviewed.jsonl")[0]["text"] == "ax"
    press(page, "y")
    with page.expect_event("dialog") as asked:
        page.close(run_before_unload=True)
    assert asked.value.type == "beforeunload"
    asked.value.dismiss()


def test_a_saved_file_continues_in_another_browser(show, chromium, tmp_path):
    page, saved = show(numbered("a", "b", "c", "d")), tmp_path / "reviewed.jsonl"
    press(page, "x", "Enter", "Alt+Enter")
    save(page, saved)
    with chromium() as browser:
        page = visit(browser.pages[0], tmp_path / "review.html")
        press(page, "y", "ArrowDown", "ArrowDown", "z")
        (tmp_path / "cut.jsonl").write_bytes(saved.read_bytes()[:-9])
        page.set_input_files("#file", tmp_path / "cut.jsonl")
        expect(page.locator("#notice")).to_contain_text("damaged")
        for answer, first in [("dismiss", "ay"), ("accept", "ax")]:
            page.once("dialog", lambda dialog, answer=answer: getattr(dialog, answer)())
            page.set_input_files("#file", saved)
            expect(page.locator("#notice")).to_contain_text("Took 1 line")
            expect(page.locator("main .text")).to_have_text([first, "b", "cz", "d"])
        assert reviews(page) == ["checked", "illegible", "checked", "unchecked"]


def test_crops_stay_legible_in_a_narrow_window(page, show):
    page.set_viewport_size({"width": 420, "height": 800})
    images = [encoded(Image.new("L", size), "TIFF") for size in [(3000, 80), (600, 600)]]
    show(numbered("long " * 60, "w" * 200, "c"), images=[*images, b""])
    page.wait_for_selector("img[src]")
    long, tall = page.locator("main img").evaluate_all(
        """all => Promise.all(all.map(async image =>
            (await image.decode(), [image.naturalHeight, image.height])))"""
    )
    assert long[0] >= 48 and long[1] >= 20 and min(tall) >= 300
    expect(page.locator(".crop").last).to_have_text("The image is an empty file.")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_five_thousand_lines(show, tmp_path):
    page = show([line(f"line {number}", number, doubts=[5]) for number in range(5000)])
    assert 0 < len(marked(page)) <= 100
    page.locator("main .text").nth(4998).click()
    press(page, "End", "x", "Enter")
    page.reload()
    expect(page.locator("#progress")).to_have_text("1 of 5,000 lines done", timeout=60_000)
    expect(page.locator(".current img[src]")).to_be_in_viewport()
    records = save(page, tmp_path / "reviewed.jsonl")
    assert (position(page), len(records), records[4998]["text"]) == (4999, 5000, "line 4998x")


def test_only_an_earlier_review_page_may_be_replaced(tmp_path):
    file = write_page(tmp_path / "review.html", [])
    check_file(Location.of(file), REVIEW_PAGE)
    file.write_text("<p>My notes</p>")
    with pytest.raises(InputError, match="not an earlier review page"):
        check_file(Location.of(file), REVIEW_PAGE)
