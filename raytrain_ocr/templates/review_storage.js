// Keeps named values in the browser, for all review pages and all of their tabs.
// Chromium holds localStorage in memory for seconds, so a crash loses it, whereas an IndexedDB
// transaction is written at once. Each value is its own entry, so tabs do not collide.
"use strict";

const STORAGE_NAME = "raytrain-ocr-review";
const stored = new Map();
const otherTabs = new BroadcastChannel(STORAGE_NAME);
const pendingWrites = new Set();
let database;

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function entriesIn(opened) {
  const store = opened.transaction("work").objectStore("work");
  const [names, values] = await Promise.all([store.getAllKeys(), store.getAll()].map(resultOf));
  return names.map((name, index) => [name, values[index]]);
}

function writeStorage(entries) {
  return new Promise((resolve, reject) => {
    const transaction = database.transaction("work", "readwrite", { durability: "strict" });
    const store = transaction.objectStore("work");
    for (const [name, value] of entries) {
      if (value === undefined || value === null) store.delete(name);
      else store.put(value, name);
    }
    transaction.oncomplete = resolve;
    transaction.onabort = reject;
    transaction.commit();
  });
}

function storageFailed() {
  document.querySelector("#storage").hidden = false;
}

function remember(entries) {
  for (const [name, value] of entries) stored.set(name, value);
}

async function keep(entries) {
  remember(entries);
  otherTabs.postMessage(entries);
  pendingWrites.add(entries);
  await writeStorage(entries).catch(storageFailed);
  pendingWrites.delete(entries);
}

/** A reload cancels the writes that still wait for the disk, so the next page repeats them. */
function setAsidePendingWrites() {
  if (pendingWrites.size) sessionStorage[STORAGE_NAME] = JSON.stringify([...pendingWrites].flat());
}

async function openStorage() {
  const opening = indexedDB.open(STORAGE_NAME);
  opening.onupgradeneeded = () => opening.result.createObjectStore("work");
  database = await resultOf(opening);
  remember(await entriesIn(database));
  const writes = JSON.parse(sessionStorage.getItem(STORAGE_NAME)) ?? [];
  if (writes.length) keep(writes);
  sessionStorage.removeItem(STORAGE_NAME);
  addEventListener("pagehide", setAsidePendingWrites);
}
