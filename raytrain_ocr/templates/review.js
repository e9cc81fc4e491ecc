// The keys, clicks and files of the review page. docs/labelling.md describes what they do.
"use strict";

const FILE_NAME = "reviewed.jsonl";
const POSITION = `position ${key}`;
const LEAST_IN_VIEW = 16; // How much of a text's height must show, in CSS pixels.
const MOST_CLICK_TRAVEL = 4; // A pointer that moves more CSS pixels is dragging.

let current = lines[0];
let justArrived = true; // Whether the caret is still where `goTo` put it.

// Moving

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
  if (line === current) return;
  keep([[POSITION, line.index]]);
  endTyping();
  current = line;
}

/** Returns whether the current text shows between the header and a phone's keyboard. */
function isInView() {
  const { top, bottom } = current.editor.getBoundingClientRect();
  const { offsetTop, height } = visualViewport;
  const from = Math.max(top, offsetTop, $("header").getBoundingClientRect().bottom);
  return Math.min(bottom, offsetTop + height) - from >= LEAST_IN_VIEW;
}

/** Keeps the current line in the middle of the window, so the eyes need not move. */
function reveal() {
  for (const element of [current.row, current.editor]) {
    element.style.scrollMarginTop = `${$("header").offsetHeight}px`;
    element.scrollIntoView({ block: "center" });
    if (isInView()) return;
  }
}

/** A line must be in sight, and so must a decision that the change would replace. */
function mayChange() {
  if (!isInView()) {
    reveal();
    notify("This line was out of sight, so the first key or click only brought it back.");
  } else if (hasConflictingDraft(current.image)) showConflicts();
  else return true;
  return false;
}

function focusOn(index) {
  makeCurrent(lines[Math.max(0, Math.min(index, lines.length - 1))]);
  current.editor.focus({ preventScroll: true });
  const { length } = current.editor.textContent;
  select(current, length, length);
  justArrived = true;
}

function goTo(index) {
  focusOn(index);
  reveal();
}

function nextUnchecked(from = current.index + 1) {
  return [...lines.slice(from), ...lines.slice(0, from)].find(({ image }) => !decisionOn(image));
}

function notifyEnd() {
  notify(
    nextUnchecked()
      ? "That was the last line. Tab goes to those that are still unchecked."
      : "Every line is done. Save the file to train on it.",
  );
}

/** Selects the first doubtful character from an offset on, and returns whether there is one. */
function selectDoubt(from) {
  const { typed, doubts } = stateOf(current.image);
  const span = spansOf(typed, doubts).find(([start]) => start >= from);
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

// Changing the current line

function setState(state, options) {
  if (JSON.stringify(state) === JSON.stringify(stateOf(current.image))) return;
  change([drafted(current.image, state)], options);
  draw([current.image]);
}

function onInput({ target }) {
  if (target !== current.editor) return drawLine(lineOf(target));
  const before = stateOf(current.image);
  const typed = target.textContent.replace(/^\n$/, ""); // An emptied editor may hold a line break.
  const doubts = afterEdit(before.doubts, before.typed, typed, caretIn(current));
  setState({ ...before, typed, doubts }, { joinsTyping: true, isTyping: true });
  drawMarks(current);
  justArrived = false;
}

/** An input method deletes the selection as it begins, and does not give it back if cancelled. */
function onCompositionStart() {
  const [line, state, end] = [current, stateOf(current.image), caretIn(current)];
  const { length } = getSelection().toString();
  const onEnd = ({ data }) => {
    if (data || line !== current) return;
    setState(state, { joinsTyping: true, isTyping: true });
    select(line, end - length, end);
  };
  if (length) line.editor.addEventListener("compositionend", onEnd, { once: true });
}

function decide(text, review, { move = goTo, ...options } = {}) {
  setState(settled({ text, review }), options);
  endTyping();
  if (current === lines.at(-1)) notifyEnd();
  move(current.index + 1);
}

function confirmLine() {
  const state = stateOf(current.image);
  if (state.review === "illegible" && !isEdited(state)) {
    notify(`Line ${current.index + 1} stays illegible, unless you restore it or type its text.`);
    return decide(state.text, "illegible", { joinsTyping: true });
  }
  if (isBlank(state.typed)) {
    return notify("A label cannot be empty. Type the text, or mark the line illegible.");
  }
  decide(state.typed, "checked", { joinsTyping: true });
}

function take(move = goTo) {
  if (current.suggestion === null) return;
  if (isBlank(current.suggestion)) return notify("The model reads nothing in this image.");
  decide(current.suggestion, "checked", { move });
}

/** Drops what was typed since the last decision, or else that decision. */
function restore() {
  const state = stateOf(current.image);
  const earlier = earlierRounds.get(current.image);
  if (isDecided(state) && state.typed !== state.text) setState(settled(state));
  else setState(earlier?.review === "checked" ? settled(earlier) : originalState(current));
  goTo(current.index);
  if (versionOf(outcomeOf(state)) !== versionOf(stateOf(current.image))) {
    notify(`Dropped the change to line ${current.index + 1}. Undo brings it back.`);
  }
}

function undo(isBack) {
  const images = travel(isBack);
  if (!images.length) return notify(`There is nothing to ${isBack ? "undo" : "redo"}.`);
  draw(images);
  const line = images.map((image) => lineOfImage.get(image)).find(Boolean);
  goTo((line ?? current).index);
  const { length } = images;
  const what = line && length === 1 ? `line ${line.index + 1}` : count(length, "line");
  notify(`${isBack ? "Undid" : "Redid"} the change to ${what}.`);
}

// Files

function save() {
  // Some programs take these characters for the end of a line.
  const escape = (character) => `\\u${hex(character)}`;
  const rows = allRecords().map((record) => `${JSON.stringify(record)}\n`);
  const file = new Blob([rows.join("").replace(/[\u0085\u2028\u2029]/g, escape)]);
  const link = Object.assign(document.createElement("a"), { download: FILE_NAME });
  link.href = URL.createObjectURL(file);
  link.click();
  rememberDownload();
  drawProgress();
  const isEmptied = (state) =>
    state.review !== "illegible" && labelOf(outcomeOf(state)) === null;
  const emptied = lines.filter(({ image }) => isEmptied(stateOf(image))).length;
  const open = conflicts().length;
  const remarks = [
    `Check that ${FILE_NAME} has arrived in this browser's downloads.`,
    emptied && `It marks ${count(emptied, "empty line")} as illegible.`,
    open && `For ${count(open, "conflict")}, it has this page's version.`,
  ];
  notify(remarks.filter(Boolean).join(" "));
}

function parseRecord(row, index) {
  try {
    const record = JSON.parse(row);
    const hasTexts = [record.image, record.text].every((value) => typeof value === "string");
    const hasReview = ["unchecked", "checked", "illegible"].includes(record.review);
    if (hasTexts && hasReview && record.fingerprint.match(/^[0-9a-f]{16}$/)) return [record];
  } catch {
    if (!row.trim()) return [];
  }
  throw new Error(`its line ${index + 1} is damaged, or is not from a review page.`);
}

/** Takes the file's decisions on undecided lines, and shows those that differ. */
async function load(file) {
  let records;
  try {
    records = (await file.text()).split("\n").flatMap(parseRecord);
  } catch ({ message }) {
    return notify(`Took nothing from ${file.name}: ${message}`);
  }
  const isOurs = ({ fingerprint }) => givenRecord(fingerprint) || imagesOfSource.has(fingerprint);
  if (!records.some(isOurs)) return notify(`${file.name} has none of this review's images.`);
  const taken = merge(records, file.name);
  draw([...lineOfImage.keys()]);
  goTo((nextUnchecked(0) ?? current).index);
  notify(`Took ${count(taken, "line")} from ${file.name}.`);
  if (conflicts().length) showConflicts();
}

/** A row stays in its place once it is decided, so a second click cannot hit the next one. */
function showConflicts() {
  const rows = conflicts().map((conflict) =>
    makeConflictRow(conflict, (takesOther, row, chosen) => {
      resolve([conflict], takesOther);
      for (const button of row.querySelectorAll("button")) button.disabled = true;
      chosen.classList.add("chosen");
      draw([conflict.record.fingerprint]);
    }),
  );
  $("#conflicts").replaceChildren(...rows);
  $("dialog").showModal();
}

function keepAll() {
  const open = conflicts();
  if (open.length) resolve(open, false);
  drawProgress();
  $("dialog").close();
}

// Keys and buttons

const CHANGES = {
  confirm: confirmLine,
  illegible: () => decide(stateOf(current.image).typed, "illegible"),
  take,
  restore,
};
const MOVES = {
  jump,
  up: () => goTo(current.index - 1),
  down: () => goTo(current.index + 1),
  pageUp: () => goTo(current.index - 10),
  pageDown: () => goTo(current.index + 10),
};
const ACTIONS = {
  ...CHANGES,
  ...MOVES,
  undo: () => undo(true),
  redo: () => undo(false),
  save,
  load: () => $("#file").click(),
  showConflicts,
  keepAll,
  closeConflicts: () => $("dialog").close(),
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
  "Ctrl+z": "undo",
  "Ctrl+Shift+z": "redo",
  "Ctrl+y": "redo",
};
// Menus, gestures and a phone's keyboard send these instead of keys.
const INPUTS = {
  historyUndo: "undo",
  historyRedo: "redo",
  insertParagraph: "confirm",
  insertLineBreak: "confirm",
};

function shortcutOf({ key, code, ctrlKey, metaKey, altKey, shiftKey }) {
  // An Arabic or a Russian layout has no S, so the place of the key counts.
  const name = /[^ -~]/.test(key) ? code.replace("Key", "") : key;
  const modifiers = [(ctrlKey || metaKey) && "Ctrl", altKey && "Alt", shiftKey && "Shift"];
  return [...modifiers, name.length === 1 ? name.toLowerCase() : name].filter(Boolean).join("+");
}

function run(action) {
  notify("");
  if (!(action in CHANGES) || mayChange()) ACTIONS[action]();
}

function onKey(event) {
  // Safari ends a composition before the keydown of its Enter, which then has the code 229.
  if (event.isComposing || event.keyCode === 229) return;
  const action = KEYS[shortcutOf(event)];
  if ($("dialog").open && action !== "save") return;
  const isForButton = event.target.closest("button") && ["Enter", "Tab"].includes(event.key);
  // A held key must not decide lines that nobody has seen.
  const isHeld = event.repeat && !(action in MOVES);
  if (isForButton ? isHeld : action || event.key === "Enter") event.preventDefault();
  if (!action || isForButton || isHeld) return;
  if (action in CHANGES && event.target !== current.editor) goTo(current.index);
  else run(action);
}

function onBeforeInput(event) {
  const action = INPUTS[event.inputType];
  if (action || /Drop|Drag/.test(event.inputType) || !mayChange()) event.preventDefault();
  if (action) run(action);
}

let press; // The last mousedown.

function onMouseDown(event) {
  // A button leaves the caret in its line, and the rest of a double-click on it does nothing.
  const isRepeat = event.detail > 1 && press?.target.closest("[data-action]");
  if (isRepeat || event.target.closest("header")) event.preventDefault();
  if (!isRepeat) press = event;
}

function onClick({ target, detail, clientX, clientY }) {
  const line = lineOf(target);
  const action = target.closest("[data-action]")?.dataset.action;
  if (detail > 1 && !(action in MOVES)) return;
  if (!line) return action && run(action);
  if (target === line.editor) return void (justArrived = false);
  const distance = press ? Math.hypot(clientX - press.clientX, clientY - press.clientY) : 0;
  if (distance > MOST_CLICK_TRAVEL || !getSelection().isCollapsed) return;
  // The page does not scroll, so another click cannot land on another line.
  notify("");
  focusOn(line.index);
  if (action && hasConflictingDraft(line.image)) showConflicts();
  else if (action) take(focusOn);
}

function onPaste(event) {
  event.preventDefault();
  const pieces = event.clipboardData.getData("text/plain").split(/[\t-\r\u0085\u2028\u2029]/);
  const text = pieces.filter(Boolean).join(" ");
  if (text && mayChange()) document.execCommand("insertText", false, text);
}

function listen() {
  const main = $("main");
  document.addEventListener("keydown", onKey);
  document.addEventListener("mousedown", onMouseDown);
  document.addEventListener("click", onClick);
  main.addEventListener("beforeinput", onBeforeInput);
  main.addEventListener("input", onInput);
  main.addEventListener("compositionstart", onCompositionStart);
  main.addEventListener("paste", onPaste);
  main.addEventListener("focusin", ({ target }) => makeCurrent(lineOf(target)));
  $("#file").addEventListener("change", async ({ target }) => {
    await load(target.files[0]);
    target.value = "";
  });
  otherTabs.onmessage = ({ data }) => {
    receive(data);
    draw(data.map(([name]) => name.replace(draftName(""), "")));
  };
  addEventListener("beforeunload", (event) => {
    // Without storage, a download that the browser has refused would be the only copy.
    const isAtRisk = $("#storage").hidden ? pendingWrites.size && hasUnsaved() : steps.done.length;
    if (isAtRisk) event.preventDefault();
  });
}

async function start() {
  if (navigator.platform.startsWith("Mac")) {
    for (const label of document.querySelectorAll("kbd.command")) {
      label.textContent = label.textContent.replace("Ctrl+", "⌘ ").replace("Alt+", "⌥ ");
    }
  }
  try {
    await openStorage();
  } catch {
    storageFailed();
  }
  makeBlocks();
  drawProgress();
  listen();
  if (!lines.length) return;
  history.scrollRestoration = "manual";
  current = lines[stored.get(POSITION)] ?? nextUnchecked(0) ?? current;
  goTo(current.index);
  if (conflicts().length) notify("Some decisions in this browser conflict with your files.");
}

start();
