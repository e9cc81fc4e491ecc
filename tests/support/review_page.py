"""Works the review page as a person does."""

import hashlib
import json

from playwright.sync_api import expect


def visit(page, file):
    page.goto(file.as_uri())
    expect(page.locator(".current .text")).to_be_focused(timeout=60_000)
    return page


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


def decisions(page):
    return list(zip(texts(page), reviews(page), strict=True))


def save(page, file):
    with page.expect_download() as started:
        press(page, "Control+s")
    assert started.value.suggested_filename == "reviewed.jsonl"
    started.value.save_as(file)
    return [json.loads(row) for row in file.read_text(encoding="utf-8").splitlines()]


def leave_old_drafts(page, records, edits):
    """Stores edits, by their line's place among the records, as the page of 0.3 did."""
    page.evaluate(
        """([key, edits]) => new Promise(done => {
            const opening = indexedDB.open(`raytrain-ocr-review-${key}`);
            opening.onupgradeneeded = () => {
                const store = opening.result.createObjectStore("work");
                for (const [at, text, review] of edits) store.put({text, review, doubts: []}, at);
            };
            opening.onsuccess = done;
        })""",
        [hashlib.sha256(json.dumps(records).encode()).hexdigest(), edits],
    )
