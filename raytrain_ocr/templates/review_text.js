// The review page's functions of a text. Offsets into a text count UTF-16 units.
"use strict";

const RTL_BLOCKS =
  "[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]";
const RTL = new RegExp(`(?=[\\p{L}\u0660-\u0669])${RTL_BLOCKS}`, "u");
const LTR = new RegExp(`(?!${RTL_BLOCKS})\\p{L}`, "u");
const graphemes = new Intl.Segmenter();
// Characters that show nothing, and spaces that are hard to count.
const INVISIBLE = /(?! )[\p{Z}\p{Cc}\p{Default_Ignorable_Code_Point}]/gu;
const ODD_SPACE = /^ | $|(?<= ) | (?= )/g;

function isMainlyLeftToRight(text) {
  const letters = text.match(/\p{L}/gu).map((letter) => LTR.test(letter));
  return 2 * letters.filter(Boolean).length > letters.length && letters[0] && letters.at(-1);
}

/** Follows `Vocabulary.direction_of`, so that a label looks as training will read it. */
function directionOf(text, { direction, byLine }) {
  if (!RTL.test(text)) return text ? "ltr" : direction;
  if (!LTR.test(text)) return "rtl";
  return byLine && isMainlyLeftToRight(text) ? "ltr" : direction;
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

/** Returns where to mark invisible characters. One without a width marks its neighbour. */
function invisibleOffsets(text) {
  return [...text.matchAll(INVISIBLE), ...text.matchAll(ODD_SPACE)].map(({ 0: found, index }) => {
    if (/\p{Zs}/u.test(found)) return index;
    return index ? index - 1 : found.length;
  });
}

const hex = (character) => character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");

/** Returns the codes of a text's invisible characters, or "" if it has none. */
function invisibleCodes(text) {
  return [...new Set(text.match(INVISIBLE))].map((character) => `U+${hex(character)}`).join(", ");
}
