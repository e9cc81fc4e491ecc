"""The review page, in real Chromium."""

import json
import random
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect
from support import draw, encoded, fitting, folder_of, small_config, write_lines
from support.review_page import (
    decisions,
    press,
    retype,
    reviews,
    save,
    texts,
    visit,
)

from raytrain_ocr import InputError, Reader
from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.formats import open_source, read_samples
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import check_file
from raytrain_ocr.labelling.review import REVIEW_PAGE, ReviewLine, Rounds, render_review
from raytrain_ocr.text.vocab import Vocabulary

CROP = encoded(draw("abc"))
BAD = ("BAD", "unchecked")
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


def write_page(file, lines, direction="ltr", images=None, **options):
    pairs = zip(lines, images or [CROP] * len(lines), strict=True)
    html = render_review("Review", "Lines", pairs, direction, **options)
    file.write_text(html, encoding="utf-8")
    return file


@pytest.fixture
def show(page, tmp_path):
    """Opens a page of the given lines. An error in its script fails the test."""
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    yield lambda *lines, **options: visit(
        page, write_page(tmp_path / "review.html", *lines, **options)
    )
    assert not errors


def position(page):
    return int(page.get_attribute(".current", "data-index"))


def marked(page, name="doubt"):
    page.wait_for_selector(".current img[src]")  # Marks appear together with the crop.
    return page.evaluate(MARKED, name)


def load(page, file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    page.set_input_files("#file", file)
    expect(page.locator("#notice")).to_contain_text(file.name)


def checked(text, number, **fields):
    return line(text, number, labelled_by=None).record() | {"review": "checked"} | fields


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
    expect(page.locator("#saved")).to_have_text("No changes since the last download")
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
    expect(page.locator("#notice")).to_contain_text("Dropped the change to line 3")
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
    vocab = Vocabulary((), direction=direction, bidi=True, by_line=True)
    labels = ["مكتبة", "رقم 25", "PDF ملف", "שלום!", "25", "(abc)", "۱۲", "١٢"]
    labels += ["the word كتاب means book", "a كتاب b"]
    lines = [line(text, n, doubts=[0]) for n, text in enumerate(labels)]
    page = show(lines, direction=direction, by_line=vocab.by_line)
    editors = page.locator("main .text")
    directions = editors.evaluate_all("all => all.map(text => getComputedStyle(text).direction)")
    assert directions == list(map(vocab.direction_of, labels))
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


def test_a_cancelled_composition_gives_back_the_text_that_it_replaced(show):
    page = show([line("abc", doubts=[1])])
    session = page.context.new_cdp_session(page)
    press(page, "Tab")
    for text in ("に", ""):
        caret = {"selectionStart": len(text), "selectionEnd": len(text)}
        session.send("Input.imeSetComposition", {"text": text} | caret)
    assert (decisions(page), marked(page)) == ([("abc", "unchecked")], ["b"])
    press(page, "x")
    assert texts(page) == ["axc"]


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
    press(first, "ArrowDown", "z")
    expect(second.locator("main .text")).to_have_text(["ax", "byz"])
    press(second, "Control+z")  # It must not erase what the other tab has done since.
    press(first, "Control+z")
    assert texts(show([line("a", 7), line("b", 8)])) == ["a", "b"]
    assert texts(show(numbered("a", "b"))) == ["ax", "by"]


@pytest.mark.parametrize("broken", ["IDBFactory.prototype.open", "IDBObjectStore.prototype.put"])
def test_without_storage_the_page_warns_and_still_saves(page, show, tmp_path, broken):
    page.add_init_script(f"{broken} = () => {{ throw new DOMException('refused') }}")
    show(numbered("a"))
    press(page, "x")
    expect(page.locator("#storage")).to_be_visible()
    assert save(page, tmp_path / "reviewed.jsonl")[0]["text"] == "ax"
    with page.expect_event("dialog") as asked:
        page.close(run_before_unload=True)
    assert asked.value.type == "beforeunload"
    asked.value.dismiss()


def test_undo_takes_back_the_last_decision_and_shows_it(show):
    page = show(numbered(*["BAD"] * 30))
    retype(page, "GOOD FIX")
    press(page, "Enter", "Alt+Enter", "PageDown", "PageDown", "Control+z")
    assert (decisions(page)[:2], position(page)) == ([("GOOD FIX", "checked"), BAD], 1)
    press(page, "PageDown", "PageDown", "Control+z")
    assert (decisions(page), position(page)) == ([BAD] * 30, 0)
    expect(page.locator(".current .text")).to_be_in_viewport()
    press(page, "Control+Shift+Z", "Control+y")
    assert decisions(page)[:3] == [("GOOD FIX", "checked"), ("BAD", "illegible"), BAD]
    press(page, "ArrowDown")
    page.dispatch_event(".current .text", "keydown", {"key": "я", "code": "KeyZ", "ctrlKey": True})
    assert decisions(page)[:2] == [("GOOD FIX", "checked"), BAD]


def test_the_mouse_changes_only_the_line_that_it_clicks(show):
    page = show([line("BAD", n, labelled_by=None, suggestion=f"reading {n}") for n in range(30)])
    press(page, "PageDown")
    readings = page.locator(".suggestion")
    readings.nth(10).dblclick(delay=30)
    box = readings.nth(11).bounding_box()
    for _ in range(2):  # This is a double-click that is too slow to count as one.
        page.mouse.click(box["x"] + 20, box["y"] + 15)
    box = readings.nth(12).bounding_box()
    page.mouse.move(box["x"] + 10, box["y"] + 15)
    page.mouse.down()
    page.mouse.move(box["x"] + 90, box["y"] + 15)
    page.mouse.up()
    taken = [("reading 10", "checked"), ("reading 11", "checked")]
    assert decisions(page) == [BAD] * 10 + taken + [BAD] * 18
    page.get_by_role("button", name="confirm").dblclick()
    assert reviews(page)[12:14] == ["checked", "unchecked"]


def test_a_line_that_is_out_of_sight_does_not_change(show):
    page = show([line("BAD", n, suggestion="cat") for n in range(30)])
    for key in ["Enter", "Control+Enter", "Alt+Enter", "x", "Backspace"]:
        page.evaluate("scrollBy(0, 2000)")
        press(page, key)
        assert (decisions(page), position(page)) == ([BAD] * 30, 0)
        expect(page.locator(".current .text")).to_be_in_viewport()
    page.evaluate(  # The text is in the window, but under the header.
        "scrollBy(0, document.querySelector('.text').getBoundingClientRect().top)"
    )
    press(page, "Enter", "Enter")
    assert reviews(page)[:2] == ["checked", "unchecked"]


def test_a_slip_of_the_finger_changes_no_decision(show, tmp_path):
    page = show(numbered("a", "b", "c", "d"))
    press(page, "Enter", "Alt+Enter", "x", "Enter")
    before = save(page, tmp_path / "reviewed.jsonl")
    session = page.context.new_cdp_session(page)
    press(page, "PageUp")
    for _ in before:
        press(page, "y", "Backspace")
        for text in ("に", ""):
            caret = {"selectionStart": len(text), "selectionEnd": len(text)}
            session.send("Input.imeSetComposition", {"text": text} | caret)
        press(page, "Space", "ArrowDown")
    assert save(page, tmp_path / "reviewed.jsonl") == before
    press(page, "PageUp", "ArrowDown", "Enter", "z", "Escape")
    for key in ("Escape", "Alt+Enter"):
        page.focus("#save")
        press(page, key)
    press(page, "ArrowUp", "q")
    assert save(page, tmp_path / "reviewed.jsonl") == before
    press(page, "Enter")
    assert decisions(page)[1] == ("bq", "checked")


# The view is noted as each event arrives, before the page can answer it by scrolling.
WATCH = """() => {
    const inView = () => {
        const box = document.querySelector(".current .text").getBoundingClientRect();
        const top = document.querySelector("header").getBoundingClientRect().bottom;
        const isInView = box.bottom > top && box.top < innerHeight;
        return isInView ? document.querySelector(".current").dataset.index : null;
    };
    let target = null;
    addEventListener("keydown", () => { target = inView() }, true);
    addEventListener("mousedown", event => {
        if (event.detail === 1) target = event.target.closest(".line")?.dataset.index;
    }, true);
    window.look = () => [target, inView(), [...document.querySelectorAll(".line")].map(
        row => [row.querySelector(".text").textContent, row.dataset.review])];
}"""


def test_random_keys_and_clicks_change_only_the_current_line(show, tmp_path):
    page = show([line("BAD", n, doubts=[1], suggestion=f"reading {n}") for n in range(20)])
    travels = ["Control+z", "Control+z", "Control+Shift+Z"]
    keys = [*"xy", "Space", "Backspace", "Delete", "Control+a", "Control+x", "Control+v", "Escape"]
    keys += [
        "Enter",
        "Enter",
        "Control+Enter",
        "Alt+Enter",
        "Tab",
        "ArrowUp",
        "ArrowDown",
        "PageUp",
    ]
    page.evaluate(WATCH)
    chance, after, changes = random.Random(0), [list(BAD)] * 20, 0
    for step in range(200):
        before, action = after, chance.choice([*keys, *travels, *["click"] * 6, "drag", "scroll"])
        x, y = chance.uniform(45, 200), chance.uniform(300, 700)
        if action == "click":
            page.mouse.click(x, y, click_count=chance.choice([1, 1, 2, 3]))
        elif action == "drag":
            page.mouse.move(x, y)
            page.mouse.down()
            page.mouse.move(x + 60, y + chance.choice([0, 120]))
            page.mouse.up()
        elif action == "scroll":
            page.evaluate("by => scrollBy(0, by)", chance.uniform(-900, 900))
        else:
            press(page, action)
        target, in_view, after = page.evaluate("look()")
        changed = {str(n) for n, pair in enumerate(after) if pair != before[n]}
        allowed = None if action in ("drag", "scroll") else in_view if action in travels else target
        assert changed <= {allowed}, (step, action)
        changes += len(changed)
    assert changes > 40
    saved = save(page, tmp_path / "reviewed.jsonl")
    assert [record["review"] for record in saved] == reviews(page)
    press(page, *["Control+z"] * changes)
    assert decisions(page) == [BAD] * 20


def test_a_saved_file_is_matched_by_fingerprint_and_each_conflict_is_shown(show, tmp_path):
    page, file = show(numbered(*"abcde")), tmp_path / "theirs.jsonl"
    press(page, "1", "Enter", "2", "Enter", "Enter")
    theirs = [checked("ax", 0), checked("b", 1, review="illegible"), checked("c", 2)]
    theirs += [checked("dx", 3), line("ex", 4).record(), checked("other", 9)]
    load(page, file, [record | {"image": "/moved.png"} for record in theirs])
    assert texts(page) == ["a1", "b2", "c", "dx", "e"]
    expect(page.locator(".conflict .version")).to_have_text(["a1", "ax", "b2", "✕ Illegible"])
    expect(page.locator(".conflict .origin").last).to_contain_text("#2")
    page.locator(".conflict button").nth(1).dblclick()
    press(page, "Escape")
    saved = save(page, tmp_path / "reviewed.jsonl")
    assert saved[:4] == [checked(text, n) for n, text in enumerate(["ax", "b2", "c", "dx"])]
    assert saved[4:] == [line("e", 4).record(), checked("other", 9, image="/moved.png")]
    expect(page.locator("#show-conflicts")).to_have_text("1 conflict")
    press(page, "Control+z", "Control+z")
    assert texts(page) == ["a1", "b2", "c", "d", "e"]

    load(page, tmp_path / "cut.jsonl", [checked("dx", 3), {"text": "no review"}])
    expect(page.locator("#notice")).to_contain_text("line 2 is damaged")
    load(page, tmp_path / "strange.jsonl", [checked("other", 9)])
    expect(page.locator("#notice")).to_contain_text("none of this review's images")
    assert len(save(page, file)) == 5 and texts(page)[3] == "d"


def test_a_conflict_outlasts_a_save_and_a_reload_until_it_is_decided(show, tmp_path):
    page = show(numbered("a", "b"))
    press(page, "1", "Enter", "2", "Enter")
    load(page, tmp_path / "theirs.jsonl", [checked("ax", 0), checked("bx", 1)])
    page.get_by_role("button", name="a1").click()
    assert save(page, tmp_path / "reviewed.jsonl") == [checked("a1", 0), checked("b2", 1)]
    page.reload()
    page.get_by_role("button", name="1 conflict").click()
    expect(page.locator(".conflict .version")).to_have_text(["b2", "bx"])


def test_a_refused_download_is_not_called_saved(page, tmp_path):
    with page.context.browser.new_context(accept_downloads=False) as context:
        page = visit(context.new_page(), write_page(tmp_path / "review.html", numbered("a")))
        with page.expect_download() as started:
            press(page, "x", "Control+s")
        assert started.value.failure()
        assert "saved" not in page.inner_text("header").replace("Load a saved", "").lower()
        page.reload()
        expect(page.locator("main .text")).to_have_text("ax")


def test_copies_are_one_line(show, tmp_path):
    copy = ReviewLine("/copy.png", "mine", 0)
    page = show([line("model's", 0), line("b", 1), copy])
    assert texts(page) == ["mine", "b"]
    press(page, "x", "Enter")
    saved = save(page, tmp_path / "reviewed.jsonl")
    assert saved[:2] == [checked("minex", 0, image="/copy.png"), checked("minex", 0)]
    load(page, tmp_path / "old.jsonl", [checked("one", 1), checked("two", 1)])
    expect(page.locator(".conflict .version")).to_have_text(["one", "two"])


def test_a_draft_does_not_override_a_label_that_has_changed_since(show, tmp_path):
    page = show([line(text, n, labelled_by=None) for n, text in enumerate("abc")])
    press(page, *["x", "Enter"] * 3)
    show([line(text, n, labelled_by=None) for n, text in enumerate(["newer", "b", "newer"])])
    assert decisions(page) == [("newer", "unchecked"), ("bx", "checked"), ("newer", "unchecked")]
    press(page, "y")
    expect(page.locator(".conflict .version")).to_have_text(["newer", "ax", "newer", "cx"])
    page.get_by_role("button", name="cx").click()
    page.get_by_role("button", name="all the rest").click()
    page.reload()
    expect(page.locator("main .text")).to_have_text(["newer", "bx", "cx"])
    expect(page.locator("#show-conflicts")).to_be_hidden()


def test_a_draft_without_a_decision_does_not_hide_one_of_an_earlier_round(show):
    press(show(numbered("a")), "x", "Backspace")
    assert reviews(show(numbered("a"), rounds=Rounds(decisions=[checked("a", 0)]))) == ["checked"]


def test_invisible_characters_are_marked_and_named(show):
    page = show([line("a\u200bb c\u00a0d ", suggestion="\u202eab"), line("a b", 1)])
    notes = page.locator(".invisible")
    assert marked(page, "invisible") == ["a", "\u00a0", " ", "a"]
    expect(notes).to_have_text(["Invisible: U+200B, U+00A0. Invisible in the model's: U+202E.", ""])
    press(page, "ArrowDown")
    page.keyboard.insert_text("\u00ad")
    expect(notes.last).to_have_text("Invisible: U+00AD.")


def test_a_phone_has_room_for_a_line_above_its_keyboard(page, tmp_path):
    file = write_page(
        tmp_path / "review.html", [line("BAD", n, suggestion="cat") for n in range(9)]
    )
    phone = {"viewport": {"width": 360, "height": 330}, "is_mobile": True, "has_touch": True}
    with page.context.browser.new_context(**phone) as context:
        page = visit(context.new_page(), file)
        for name in ("confirm", "take", "illegible", "undo"):
            button = page.get_by_role("button", name=name)
            assert button.bounding_box()["height"] >= 36
            button.tap()
        assert decisions(page)[:3] == [("BAD", "checked"), ("cat", "checked"), BAD]
        header, row = (page.locator(part).bounding_box() for part in ("header", ".current"))
        assert header["y"] + header["height"] <= row["y"] <= 330 - row["height"]
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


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
    of_0_3 = '<p><small class="faint">A review page of raytrain-ocr.</small></p>'
    for content in ("<p>My notes</p>", of_0_3):  # Only that page finds its own unsaved edits.
        file.write_text(content)
        with pytest.raises(InputError, match="not an earlier review page"):
            check_file(Location.of(file), REVIEW_PAGE)
