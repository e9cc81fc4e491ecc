// The script of review.html. docs/review.md describes what it does.
// Labels reach the document only as text nodes. Offsets into a text count UTF-16 units.
"use strict";

const BLOCK_LINES = 25;
const CROP_HEIGHT = { preferred: 40, least: 22 }; // In CSS pixels.
const FILE_NAME = "reviewed.jsonl";

const $ = (selector, parent = document) => parent.querySelector(selector);
const { key, direction, lines } = JSON.parse($("#content").textContent);

// What the person has done. A line's index maps to its {text, review, doubts} if it has changed.
// "position" is the index of the current line, and "unsaved" whether a file lacks any change.
const work = new Map();
let current = lines[0];
let justArrived = true; // Whether the caret is still where `goTo` put it.

// Text

const RTL_BLOCKS =
  "[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]";
const RTL = new RegExp(`(?=[\\p{L}\u0660-\u0669])${RTL_BLOCKS}`, "u");
const LTR = new RegExp(`(?!${RTL_BLOCKS})\\p{L}`, "u");
const graphemes = new Intl.Segmenter();

/** Follows `unicode_text.line_direction`, so that a label looks as training will read it. */
function directionOf(text) {
  if (!RTL.test(text)) return text ? "ltr" : direction;
  return LTR.test(text) ? direction : "rtl";
}

const isBlank = (text) => !/[^\p{Z}\p{Cc}\p{Cf}]/u.test(text);
const thousands = new Intl.NumberFormat("en").format;
const count = (number, noun) => `${thousands(number)} ${noun}${number === 1 ? "" : "s"}`;

/** Turns indices of code points into offsets. */
function offsetsOf(text, indices) {
  const characters = [...text];
  return indices.map((index) => characters.slice(0, index).join("").length);
}

/** Returns [start, end] of each marked character, with its combining marks. */
function spansOf(text, offsets) {
  const segments = offsets.length ? graphemes.segment(text) : null;
  const found = offsets.map((offset) => segments.containing(offset)).filter(Boolean);
  return [...new Map(found.map(({ index, segment }) => [index, index + segment.length]))];
}

/** Moves offsets along with an edit that ends at `caret`, and drops those that it replaced. */
function afterEdit(offsets, before, after, caret) {
  const shorter = Math.min(before.length, after.length);
  let head = 0;
  let tail = 0;
  const mostTail = Math.min(shorter, after.length - caret);
  while (tail < mostTail && before.at(-1 - tail) === after.at(-1 - tail)) tail++;
  while (head < shorter - tail && before[head] === after[head]) head++;
  return offsets
    .filter((offset) => offset < head || offset >= before.length - tail)
    .map((offset) => (offset < head ? offset : offset + after.length - before.length));
}

// The state of a line

const stateOf = (line) => work.get(line.index) ?? line.original;
const decided = (text, review) => ({ text, review, doubts: [] });

/** An empty text is never a label, so an emptied line counts as illegible. */
function reviewOf(line) {
  const { text, review } = stateOf(line);
  return review === "checked" && isBlank(text) ? "illegible" : review;
}

function captionOf(line) {
  const { text, review } = stateOf(line);
  if (review === "unchecked") return line.record.labelled_by ? "Model's text" : "Unchecked";
  if (review === "illegible") return "✕ Illegible";
  if (isBlank(text)) return "✕ Empty, so illegible";
  return text === line.original.text ? "✓ Checked" : "✓ Corrected";
}

function recordOf(line) {
  const record = { ...line.record, text: stateOf(line).text, review: reviewOf(line) };
  if (record.review !== "unchecked") delete record.labelled_by;
  return record;
}

// Storage. Chromium holds localStorage in memory for seconds, so a crash loses it, whereas an
// IndexedDB transaction is written at once. Each line is its own entry, so tabs do not collide.

const STORAGE_NAME = `raytrain-ocr-review-${key}`;
const otherTabs = new BroadcastChannel(STORAGE_NAME);
const pendingWrites = new Set();
let database;

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function readStorage() {
  const opening = indexedDB.open(STORAGE_NAME);
  opening.onupgradeneeded = () => opening.result.createObjectStore("work");
  database = await resultOf(opening);
  const store = database.transaction("work").objectStore("work");
  const [names, values] = await Promise.all([store.getAllKeys(), store.getAll()].map(resultOf));
  return names.map((name, index) => [name, values[index]]);
}

function writeStorage(entries) {
  return new Promise((resolve, reject) => {
    const transaction = database.transaction("work", "readwrite", { durability: "strict" });
    const store = transaction.objectStore("work");
    for (const [name, value] of entries) {
      if (value === null) store.delete(name);
      else store.put(value, name);
    }
    transaction.oncomplete = resolve;
    transaction.onabort = reject;
    transaction.commit();
  });
}

function storageFailed() {
  $("#storage").hidden = false;
}

/** Shows entries of `work`, which come from this tab, another tab or storage. */
function apply(entries) {
  for (const [name, value] of entries) {
    work.set(name, value);
    if (lines[name]) drawLine(lines[name]);
  }
  drawProgress();
}

async function keep(entries) {
  apply(entries);
  otherTabs.postMessage(entries);
  pendingWrites.add(entries);
  await writeStorage(entries).catch(storageFailed);
  pendingWrites.delete(entries);
}

/** A reload cancels the writes that still wait for the disk, so the next page repeats them. */
function setAsidePendingWrites() {
  if (pendingWrites.size) sessionStorage[STORAGE_NAME] = JSON.stringify([...pendingWrites].flat());
}

async function repeatPendingWrites() {
  const entries = JSON.parse(sessionStorage.getItem(STORAGE_NAME));
  if (entries) keep(entries);
  sessionStorage.removeItem(STORAGE_NAME);
}

/** Gives a line a new state, or its original one if `state` is null. */
function change(line, state) {
  if (JSON.stringify(state) === JSON.stringify(work.get(line.index) ?? null)) return;
  keep([[line.index, state], ["unsaved", true]]);
}

// Drawing. Highlights paint over the text without splitting it, so Arabic letters stay joined.

const highlights = { doubt: new Highlight(), difference: new Highlight() };
for (const entry of Object.entries(highlights)) CSS.highlights.set(...entry);

/** Returns [node, offset] for an offset into an element, whose text editing may have split. */
function pointAt(element, offset) {
  for (const node of element.childNodes) {
    if (offset <= node.length) return [node, offset];
    offset -= node.textContent.length;
  }
  return [element, 0];
}

function rangeOf(element, start, end) {
  const [startContainer, startOffset] = pointAt(element, start);
  const [endContainer, endOffset] = pointAt(element, end);
  return new StaticRange({ startContainer, startOffset, endContainer, endOffset });
}

/** Marks only lines near the screen, because every highlight slows every keystroke. */
function drawMarks(line) {
  for (const [highlight, range] of line.marks.splice(0)) highlight.delete(range);
  if (!line.isNear) return;
  const mark = (highlight, element, offsets) => {
    for (const span of spansOf(element.textContent, offsets)) {
      const range = rangeOf(element, ...span);
      highlight.add(range);
      line.marks.push([highlight, range]);
    }
  };
  mark(highlights.doubt, line.editor, stateOf(line).doubts);
  if (line.suggestion === null) return;
  const differences = offsetsOf(line.suggestion, line.differences);
  mark(highlights.difference, $(".suggestion", line.row), differences);
}

function drawLine(line) {
  const { text } = stateOf(line);
  if (line.editor.textContent !== text) line.editor.textContent = text;
  line.editor.dir = directionOf(text);
  line.row.dataset.review = reviewOf(line);
  $(".state", line.row).textContent = captionOf(line);
  drawMarks(line);
}

function drawProgress() {
  const done = lines.filter((line) => stateOf(line).review !== "unchecked").length;
  $("#progress").textContent = `${thousands(done)} of ${count(lines.length, "line")} done`;
  $("progress").value = done / (lines.length || 1);
  const unsaved = work.get("unsaved");
  const captions = { true: "Changes not yet saved to a file", false: "Saved to a file" };
  $("#saved").textContent = captions[unsaved] ?? "No changes";
  $("#saved").classList.toggle("unsaved", unsaved === true);
}

function notify(message) {
  $("#notice").textContent = message;
  $("#notice").hidden = !message;
}

/** Enlarges a small crop, and lets a very long one scroll instead of shrinking to a thread. */
function sizeCrop(line, image) {
  if (line.fault) return image.replaceWith(line.fault);
  const [width, height] = line.size;
  Object.assign(image.style, {
    aspectRatio: `${width} / ${height}`,
    width: `${width * Math.max(1, CROP_HEIGHT.preferred / height)}px`,
    minWidth: `${(width / height) * CROP_HEIGHT.least}px`,
  });
}

/** Loading every crop at the start would delay a long page. */
function setNear(line, isNear) {
  line.isNear = isNear;
  if (isNear && line.crop) $("img", line.row).src ||= line.crop;
  drawMarks(line);
}

function makeRow(line, index) {
  const row = $("#line").content.firstElementChild.cloneNode(true);
  const { text } = line.record;
  const original = { text, review: "unchecked", doubts: offsetsOf(text, line.doubts) };
  Object.assign(line, { index, row, original, editor: $(".text", row), marks: [] });
  row.dataset.index = index;
  line.editor.ariaLabel = `Line ${index + 1}`;
  $(".facts", row).textContent =
    `#${index + 1}` + (line.confidence ? ` · ${line.confidence} confident` : "");
  $(".origin", row).textContent = line.origin;
  const suggestion = $(".suggestion", row);
  suggestion.textContent = line.suggestion;
  if (line.suggestion === null) suggestion.remove();
  else suggestion.dir = directionOf(line.suggestion);
  sizeCrop(line, $("img", row));
  drawLine(line);
  return row;
}

function makeBlocks() {
  const rows = lines.map(makeRow);
  for (let start = 0; start < lines.length; start += BLOCK_LINES) {
    const members = lines.slice(start, start + BLOCK_LINES);
    const block = document.createElement("section");
    block.style.setProperty("--lines", members.length);
    block.append(...rows.slice(start, start + BLOCK_LINES));
    block.addEventListener("contentvisibilityautostatechange", ({ skipped }) => {
      for (const line of members) setNear(line, !skipped);
    });
    $("main").append(block);
  }
}

// Moving and editing

const lineOf = (element) => lines[element.closest(".line")?.dataset.index];

function select(line, start, end) {
  getSelection().setBaseAndExtent(...pointAt(line.editor, start), ...pointAt(line.editor, end));
}

/** Returns the offset in a line at which the selection ends. */
function caretIn(line) {
  const selection = getSelection();
  if (!line.editor.contains(selection.focusNode)) return 0;
  const range = selection.getRangeAt(0).cloneRange();
  range.setStart(line.editor, 0);
  return range.toString().length;
}

function makeCurrent(line) {
  current.row.classList.remove("current");
  line.row.classList.add("current");
  if (line !== current) keep([["position", line.index]]);
  current = line;
}

/** Keeps the current line in the middle of the window, so the eyes need not move. */
function goTo(index) {
  const line = lines[Math.max(0, Math.min(index, lines.length - 1))];
  makeCurrent(line);
  line.editor.focus({ preventScroll: true });
  const { length } = stateOf(line).text;
  select(line, length, length);
  line.row.scrollIntoView({ block: "center" });
  justArrived = true;
}

/** Replaces the current text as typing would, so that Ctrl+Z brings it back. */
function replaceText(text) {
  if (text === stateOf(current).text) return;
  current.editor.focus();
  getSelection().selectAllChildren(current.editor);
  document.execCommand(text ? "insertText" : "delete", false, text);
}

function onInput({ target }) {
  const line = lineOf(target);
  const before = stateOf(line);
  const text = target.textContent.replace(/^\n$/, ""); // An emptied editor may hold a line break.
  const doubts = afterEdit(before.doubts, before.text, text, caretIn(line));
  change(line, text === line.original.text ? null : { text, review: "checked", doubts });
  drawMarks(line);
  justArrived = false;
}

function nextUnchecked() {
  const onward = [...lines.slice(current.index + 1), ...lines.slice(0, current.index + 1)];
  return onward.find((line) => reviewOf(line) === "unchecked");
}

function notifyEnd() {
  notify(
    nextUnchecked()
      ? "That was the last line. Tab goes to those that are still unchecked."
      : "Every line is done. Save the file to train on it.",
  );
}

function decide(review) {
  const { text } = stateOf(current);
  if (review === "checked" && isBlank(text)) {
    return notify("A label cannot be empty. Type the text, or mark the line illegible.");
  }
  change(current, decided(text, review));
  if (current === lines.at(-1)) notifyEnd();
  goTo(current.index + 1);
}

/** Selects the first doubtful character from an offset on, and returns whether there is one. */
function selectDoubt(from) {
  const { text, doubts } = stateOf(current);
  const span = spansOf(text, doubts).find(([start]) => start >= from);
  if (!span) return false;
  select(current, ...span);
  justArrived = false;
  return true;
}

function jump() {
  if (selectDoubt(justArrived ? 0 : caretIn(current))) return;
  const line = nextUnchecked();
  if (!line) return notifyEnd();
  goTo(line.index);
  selectDoubt(0);
}

// Files

function save() {
  // Some programs take these characters for the end of a line.
  const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const rows = lines.map((line) => `${JSON.stringify(recordOf(line))}\n`);
  const file = new Blob([rows.join("").replace(/[\u0085\u2028\u2029]/g, escape)]);
  const link = Object.assign(document.createElement("a"), { download: FILE_NAME });
  link.href = URL.createObjectURL(file);
  link.click();
  keep([["unsaved", false]]);
  const emptied = lines.filter((line) => reviewOf(line) !== stateOf(line).review).length;
  const remark = emptied ? ` It marks ${count(emptied, "empty line")} as illegible.` : "";
  notify(`${FILE_NAME} goes to this browser's downloads.${remark}`);
}

/** Returns [line, record] for the records of a saved file that belong to this page. */
function matchRecords(content) {
  const records = content.split("\n").filter((row) => row.trim()).map((row) => JSON.parse(row));
  const identity = ({ image, fingerprint }) => `${fingerprint} ${image}`;
  const waiting = Map.groupBy(lines, (line) => identity(line.record)); // An image may repeat.
  return records.flatMap((record) => {
    const isValid = ["unchecked", "checked", "illegible"].includes(record.review);
    if (!isValid || typeof record.text !== "string") throw new SyntaxError();
    const line = waiting.get(identity(record))?.shift();
    return line ? [[line, record]] : [];
  });
}

/** Takes the file's decisions. Its unchecked lines erase nothing. */
async function load(file) {
  const matches = await file.text().then(matchRecords).catch(() => []);
  if (!matches.length) return notify(`${file.name} is damaged, or was not saved from this review.`);
  const news = matches.filter(
    ([line, { text, review }]) =>
      review !== "unchecked" && (review !== reviewOf(line) || text !== stateOf(line).text),
  );
  const conflicts = news.filter(([line]) => reviewOf(line) !== "unchecked").length;
  const question = `Replace ${count(conflicts, "line")} that you have decided differently here?`;
  const taken = conflicts && !confirm(question)
    ? news.filter(([line]) => reviewOf(line) === "unchecked")
    : news;
  const entries = taken.map(([{ index }, { text, review }]) => [index, decided(text, review)]);
  if (entries.length) keep([...entries, ["unsaved", true]]);
  goTo((lines.find((line) => reviewOf(line) === "unchecked") ?? current).index);
  notify(`Took ${count(entries.length, "line")} from ${file.name}.`);
}

// Keys and buttons

const ACTIONS = {
  confirm: () => decide("checked"),
  illegible: () => decide("illegible"),
  take() {
    if (current.suggestion === null) return;
    if (isBlank(current.suggestion)) return notify("The model reads nothing in this image.");
    replaceText(current.suggestion);
    decide("checked");
  },
  restore() {
    replaceText(current.original.text);
    change(current, null);
    goTo(current.index);
  },
  jump,
  up: () => goTo(current.index - 1),
  down: () => goTo(current.index + 1),
  pageUp: () => goTo(current.index - 10),
  pageDown: () => goTo(current.index + 10),
  save,
  load: () => $("#file").click(),
};

// No shortcut is Alt with a letter, which types a character on macOS and with AltGr.
const KEYS = {
  Enter: "confirm",
  "Shift+Enter": "confirm", // Shift may still be down from a capital letter.
  "Ctrl+Enter": "take",
  "Alt+Enter": "illegible",
  Escape: "restore",
  Tab: "jump",
  ArrowUp: "up",
  ArrowDown: "down",
  PageUp: "pageUp",
  PageDown: "pageDown",
  "Ctrl+s": "save",
};

function shortcutOf({ key, code, ctrlKey, metaKey, altKey, shiftKey }) {
  const isS = key === "S" || (code === "KeyS" && /[^ -~]/.test(key)); // Arabic layouts have no S.
  const modifiers = [(ctrlKey || metaKey) && "Ctrl", altKey && "Alt", shiftKey && "Shift"];
  return [...modifiers, isS ? "s" : key].filter(Boolean).join("+");
}

function run(action) {
  notify("");
  ACTIONS[action]();
}

function onKey(event) {
  // Safari ends a composition before the keydown of its Enter, which then has the code 229.
  if (event.isComposing || event.keyCode === 229) return;
  const action = KEYS[shortcutOf(event)];
  const isForButton = event.target.closest("button") && ["Enter", "Tab"].includes(event.key);
  if (!action || isForButton) return;
  event.preventDefault();
  // A held key must not confirm lines that nobody has seen.
  if (event.repeat && ["confirm", "take", "illegible", "save"].includes(action)) return;
  run(action);
}

function onClick({ target }) {
  const line = lineOf(target);
  const action = target.closest("[data-action]")?.dataset.action;
  if (line && target === line.editor) justArrived = false;
  else if (line && (action || getSelection().isCollapsed)) goTo(line.index);
  if (action) run(action);
}

function onPaste(event) {
  event.preventDefault();
  const pieces = event.clipboardData.getData("text/plain").split(/[\t-\r\u0085\u2028\u2029]/);
  const text = pieces.filter(Boolean).join(" ");
  if (text) document.execCommand("insertText", false, text);
}

function listen() {
  const main = $("main");
  document.addEventListener("keydown", onKey);
  document.addEventListener("click", onClick);
  main.addEventListener("input", onInput);
  main.addEventListener("paste", onPaste);
  main.addEventListener("focusin", ({ target }) => makeCurrent(lineOf(target)));
  main.addEventListener("beforeinput", (event) => {
    if (/Paragraph|LineBreak|Drop|Drag/.test(event.inputType)) event.preventDefault();
  });
  // A click on a button leaves the caret in its line.
  $("header").addEventListener("mousedown", (event) => event.preventDefault());
  $("#file").addEventListener("change", async ({ target }) => {
    await load(target.files[0]);
    target.value = "";
  });
  otherTabs.onmessage = ({ data }) => apply(data);
  addEventListener("beforeunload", (event) => {
    const isAtRisk = pendingWrites.size || !$("#storage").hidden;
    if (isAtRisk && work.get("unsaved")) event.preventDefault();
  });
  addEventListener("pagehide", setAsidePendingWrites);
}

async function start() {
  if (navigator.platform.startsWith("Mac")) {
    for (const label of document.querySelectorAll("kbd.command")) {
      label.textContent = label.textContent.replace("Ctrl+", "⌘ ").replace("Alt+", "⌥ ");
    }
  }
  const stored = (await readStorage().catch(storageFailed)) ?? [];
  makeBlocks();
  apply(stored);
  await repeatPendingWrites().catch(storageFailed);
  if (!lines.length) return;
  listen();
  history.scrollRestoration = "manual";
  current = lines[work.get("position") ?? 0];
  goTo(current.index);
}

start();
