// Draws the lines of the review page. Labels reach the document only as text nodes.
"use strict";

const BLOCK_LINES = 25;
const CROP_HEIGHT = { preferred: 40, least: 22 }; // In CSS pixels.

const $ = (selector, parent = document) => parent.querySelector(selector);
const fromTemplate = (selector) => $(selector).content.firstElementChild.cloneNode(true);

// Highlights paint over the text without splitting it, so Arabic letters stay joined.
const highlights = {
  invisible: new Highlight(),
  doubt: new Highlight(),
  difference: new Highlight(),
};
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
  mark(highlights.doubt, line.editor, stateOf(line.image).doubts);
  mark(highlights.invisible, line.editor, invisibleOffsets(line.editor.textContent));
  if (line.suggestion === null) return;
  const suggestion = $(".suggestion", line.row);
  mark(highlights.difference, suggestion, offsetsOf(line.suggestion, line.differences));
  mark(highlights.invisible, suggestion, invisibleOffsets(line.suggestion));
}

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
  element.dir = directionOf(text, content);
}

function captionOf(line, state) {
  const { text, review } = outcomeOf(state);
  if (review === "unchecked") return line.record.labelled_by ? "Model's text" : "Unchecked";
  if (review === "checked") return text === line.record.text ? "✓ Checked" : "✓ Corrected";
  if (state.review !== "illegible") return "✕ Empty, so illegible";
  return isEdited(state) ? "✕ Illegible until you confirm" : "✕ Illegible";
}

function describeInvisible(text, whose = "") {
  const codes = invisibleCodes(text ?? "");
  return codes && `Invisible${whose}: ${codes}. `;
}

function drawLine(line) {
  const state = stateOf(line.image);
  setText(line.editor, state.typed);
  line.row.dataset.review = outcomeOf(state).review;
  $(".state", line.row).textContent = captionOf(line, state);
  $(".invisible", line.row).textContent =
    describeInvisible(state.typed) + describeInvisible(line.suggestion, " in the model's");
  drawMarks(line);
}

function drawProgress() {
  const done = lines.filter((line) => line.row.dataset.review !== "unchecked").length;
  const others = otherDecisions().length;
  $("#progress").textContent = `${thousands(done)} of ${count(lines.length, "line")} done`;
  $("#others").textContent = others ? `and ${thousands(others)} of other rounds` : "";
  $("progress").value = done / (lines.length || 1);
  // A page cannot learn whether the browser has written a download.
  const settled = stored.has(LAST_DOWNLOAD) ? "No changes since the last download" : "No changes";
  const unsaved = hasUnsaved();
  $("#saved").textContent = unsaved ? "Changes not yet saved to a file" : settled;
  $("#saved").classList.toggle("unsaved", unsaved);
  const open = conflicts().length;
  Object.assign($("#show-conflicts"), { hidden: !open, textContent: count(open, "conflict") });
}

/** Draws the lines of those images that the page shows. */
function draw(images) {
  for (const line of images.flatMap((image) => lineOfImage.get(image) ?? [])) drawLine(line);
  drawProgress();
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
  const row = fromTemplate("#line");
  const image = line.record.fingerprint;
  Object.assign(line, { index, image, row, editor: $(".text", row), marks: [] });
  row.dataset.index = index;
  line.editor.ariaLabel = `Line ${index + 1}`;
  const copies = line.copies.length && `${line.copies.length + 1} copies`;
  const facts = [`#${index + 1}`, line.confidence && `${line.confidence} confident`, copies];
  $(".facts", row).textContent = facts.filter(Boolean).join(" · ");
  $(".origin", row).textContent = line.origin;
  if (line.suggestion === null) $(".suggestion", row).remove();
  else setText($(".suggestion", row), line.suggestion);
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

/** A click on one of the two versions calls `choose`, with whether it is the other one. */
function makeConflictRow({ record, where }, choose) {
  const row = fromTemplate("#conflict");
  const line = lineOfImage.get(record.fingerprint);
  $(".origin", row).textContent = line ? `#${line.index + 1} · ${line.origin}` : record.image;
  if (line?.crop) sizeCrop(line, Object.assign($("img", row), { src: line.crop, loading: "lazy" }));
  else $(".crop", row).remove();
  const own = decisionOn(record.fingerprint) ?? givenRecord(record.fingerprint);
  for (const [index, version] of [own, record].entries()) {
    const button = row.querySelectorAll("button")[index];
    const heading = index ? `Take from ${where}` : "Keep this page's";
    $("small", button).textContent = `${heading}. ${describeInvisible(labelOf(version))}`;
    setText($(".version", button), labelOf(version) ?? "✕ Illegible");
    button.onclick = () => choose(index === 1, row, button);
  }
  return row;
}
