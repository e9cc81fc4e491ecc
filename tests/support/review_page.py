"""Works the review page as a person does."""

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
