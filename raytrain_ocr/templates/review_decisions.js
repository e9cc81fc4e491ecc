// A review is a list of decisions, one for each image, with one undo history.
// An image is named by its fingerprint, and a "record" is a row of the saved file.
"use strict";

const content = JSON.parse(document.querySelector("#content").textContent);
const { key, source, lines } = content;
const lineOfImage = new Map(lines.map((line) => [line.record.fingerprint, line]));
const earlierRounds = new Map(content.decisions.map((record) => [record.fingerprint, record]));
const imagesOfSource = new Set(content.images.match(/.{16}/g));

// States. A state has the last decision's `text` and `review`, the text as it is `typed` now, and
// the offsets of its `doubts`.

const settled = ({ text, review }) => ({ text, review, typed: text, doubts: [] });
const isDecided = ({ review }) => review !== "unchecked";
const isEdited = ({ text, typed }) => typed.trim() !== text.trim();
const labelOf = ({ text, review }) => (review === "illegible" ? null : text);
const versionOf = (record) => JSON.stringify([record.review, labelOf(record)]);

/** A changed text is a decision too, unless it is a stray space or the line is illegible. */
function outcomeOf(state) {
  if (state.review === "illegible" || !isEdited(state)) {
    return { text: state.text, review: state.review };
  }
  return { text: state.typed, review: isBlank(state.typed) ? "illegible" : "checked" };
}

function withOutcome(record, { text, review }) {
  if (review === "unchecked") return record;
  const { labelled_by: _, ...others } = record;
  return { ...others, text, review };
}

function originalState({ record, doubts }) {
  return { ...settled(record), doubts: offsetsOf(record.text, doubts) };
}

// Drafts. The browser keeps one for each image that the person has worked on, on any page. It has
// the `state` on the page `key` of a `source`, the `record` to save, and the other versions that
// the person has `seen` and set aside.

const draftName = (image) => `draft ${image}`;
const draftOf = (image) => stored.get(draftName(image));
const entryOf = (draft) => [draftName(draft.record.fingerprint), draft];

/** Returns the record that the command found for an image, if it gave the page one. */
const givenRecord = (image) => earlierRounds.get(image) ?? lineOfImage.get(image)?.record;

/** Returns an image's draft, if it belongs to this review. */
function ownDraft(image) {
  const draft = draftOf(image);
  if (!draft || draft.key === key) return draft;
  const belongs = givenRecord(image) || (draft.source === source && imagesOfSource.has(image));
  return belongs && isDecided(draft.record) ? draft : undefined;
}

/** A draft does not override a person's text that has changed in the files since it was made. */
function isOutdated(draft) {
  const given = givenRecord(draft.record.fingerprint);
  if (!given || given.labelled_by) return false;
  const agrees = isDecided(draft.record) && labelOf(given) === labelOf(draft.record);
  return !agrees && !draft.seen.includes(versionOf(given));
}

function currentDraft(image) {
  const draft = ownDraft(image);
  return draft && !isOutdated(draft) ? draft : undefined;
}

/** Returns the state of an image, which must be on this page or have a decision. */
function stateOf(image) {
  const draft = currentDraft(image);
  if (draft) return draft.key === key ? draft.state : settled(draft.record);
  const earlier = earlierRounds.get(image);
  return earlier ? settled(earlier) : originalState(lineOfImage.get(image));
}

/** Returns the record with the decision on an image, if there is one. */
function decisionOn(image) {
  const record = currentDraft(image)?.record ?? earlierRounds.get(image);
  return record && isDecided(record) ? record : undefined;
}

function draftedImages() {
  return [...stored.values()].flatMap((value) => value?.record?.fingerprint ?? []);
}

const touchedImages = () => [...new Set([...earlierRounds.keys(), ...draftedImages()])];

function withSeen(draft, ...records) {
  const versions = records.filter(Boolean).map(versionOf);
  return { ...draft, seen: [...new Set([...draft.seen, ...versions])] };
}

/** Returns a new draft. `other` is a version from elsewhere that the person takes or refuses. */
function drafted(image, state, other) {
  const [given, before] = [givenRecord(image), currentDraft(image)];
  const record = lineOfImage.get(image)?.record ?? given ?? before?.record ?? other;
  const draft = { key, source, state, record: withOutcome(record, outcomeOf(state)) };
  return withSeen({ ...draft, seen: before?.seen ?? [] }, given, other);
}

// The history. A step has the drafts of its images before and after it.

const steps = { done: [], undone: [] };
let typing = null; // The last step, while more typing belongs to it.

const endTyping = () => (typing = null);

/** Makes one step of the drafts, or adds them to the typing before. */
function change(drafts, { joinsTyping = false, isTyping = false } = {}) {
  const after = drafts.map(entryOf);
  if (!(joinsTyping && typing)) {
    steps.done.push({ before: after.map(([name]) => [name, stored.get(name)]) });
  }
  const images = drafts.map(({ record }) => record.fingerprint);
  const step = Object.assign(steps.done.at(-1), { after, images });
  typing = isTyping ? step : null;
  steps.undone = [];
  keep(after);
}

/** Undoes or redoes a step, and returns its images. */
function travel(isBack) {
  const [from, to] = isBack ? [steps.done, steps.undone] : [steps.undone, steps.done];
  const step = from.pop();
  if (!step) return [];
  endTyping();
  to.push(step);
  keep(isBack ? step.before : step.after);
  return step.images;
}

/** Takes the entries of another tab. Undoing here must not erase what was decided there. */
function receive(entries) {
  const versionIn = (value) => value?.record && versionOf(value.record);
  const isNew = ([name, value]) => versionIn(value) !== versionIn(stored.get(name));
  const names = new Set(entries.filter(isNew).map(([name]) => name));
  const isUntouched = ({ after }) => !after.some(([name]) => names.has(name));
  for (const list of ["done", "undone"]) steps[list] = steps[list].filter(isUntouched);
  if (typing && !isUntouched(typing)) endTyping();
  remember(entries);
}

// Conflicts. Each has another `record` for an image, and says `where` that comes from.

const OFFERED = `offered ${source}`; // It lists the conflicts that no draft holds.
const offered = () => stored.get(OFFERED) ?? [];
const choiceOf = ({ record }) => JSON.stringify([record.fingerprint, labelOf(record)]);

function differs(record) {
  const image = record.fingerprint;
  const own = decisionOn(image) ?? givenRecord(image);
  return own && labelOf(own) !== labelOf(record);
}

function hasConflictingDraft(image) {
  const draft = ownDraft(image);
  return draft && isDecided(draft.record) && isOutdated(draft);
}

function conflicts() {
  const drafts = draftedImages().filter(hasConflictingDraft).map(draftOf);
  return [
    ...drafts.map(({ record }) => ({ record, where: "an earlier page" })),
    ...offered().filter(({ record }) => differs(record)),
  ];
}

function resolve(chosen, takesOther) {
  const draftFor = ({ record }) => {
    const state = takesOther ? settled(record) : stateOf(record.fingerprint);
    return drafted(record.fingerprint, state, record);
  };
  change(chosen.map(draftFor));
  const closed = new Set(chosen.map(choiceOf));
  keep([[OFFERED, offered().filter((conflict) => !closed.has(choiceOf(conflict)))]]);
}

/** Takes the decisions on undecided images as one step, and returns how many there are. */
function merge(records, where) {
  const [news, rivals] = [new Map(), []];
  for (const record of records.filter(isDecided)) {
    const image = record.fingerprint;
    const own = hasConflictingDraft(image) ? givenRecord(image) : decisionOn(image);
    const first = own ?? news.get(image)?.record;
    if (!first) news.set(image, drafted(image, settled(record), record));
    else if (labelOf(first) !== labelOf(record)) rivals.push(record);
  }
  offer(rivals, where);
  if (news.size) change([...news.values()]);
  return news.size;
}

function offer(records, where) {
  const all = [...offered(), ...records.map((record) => ({ record, where }))];
  const distinct = new Map(all.map((conflict) => [choiceOf(conflict), conflict]));
  if (records.length) keep([[OFFERED, [...distinct.values()]]]);
}

// The saved file

const LAST_DOWNLOAD = `download ${source}`; // It maps each image to its version in that file.

/** Returns the decisions on images that this page does not show, with their newest paths. */
function otherDecisions() {
  const others = touchedImages().filter((image) => !lineOfImage.has(image));
  return others
    .flatMap((image) => decisionOn(image) ?? [])
    .map((record) => withOutcome(earlierRounds.get(record.fingerprint) ?? record, record));
}

/** Returns the rows of the file. The copies of an image share its decision. */
function allRecords() {
  const shown = lines.flatMap(({ record, copies }) => {
    const outcome = outcomeOf(stateOf(record.fingerprint));
    return [record, ...copies].map((copy) => withOutcome(copy, outcome));
  });
  return [...shown, ...otherDecisions()];
}

const versionOrNone = (record) => (record ? versionOf(record) : "");

/** If the file comes back as `data.corrections`, it does not outdate what was done after it. */
function rememberDownload() {
  const drafts = draftedImages().flatMap((image) => currentDraft(image) ?? []);
  const unseen = drafts.filter(({ seen, record }) => !seen.includes(versionOf(record)));
  const versions = touchedImages()
    .filter((image) => decisionOn(image) || earlierRounds.has(image))
    .map((image) => [image, versionOrNone(decisionOn(image))]);
  keep([
    ...unseen.map((draft) => entryOf(withSeen(draft, draft.record))),
    [LAST_DOWNLOAD, Object.fromEntries(versions)],
  ]);
}

/** Returns whether any decision differs from the last download, or else from the earlier rounds. */
function hasUnsaved() {
  const download = stored.get(LAST_DOWNLOAD) ?? {};
  const images = [...touchedImages(), ...Object.keys(download).filter(givenRecord)];
  const filed = (image) => download[image] ?? versionOrNone(earlierRounds.get(image));
  const isOurs = (image) => givenRecord(image) || ownDraft(image);
  return images.some((image) => isOurs(image) && versionOrNone(decisionOn(image)) !== filed(image));
}
