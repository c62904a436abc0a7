
"use strict";
const getElement = (id) => document.getElementById(id);
const entries = [...document.querySelectorAll(".entry")];
const getName = (entry) => JSON.parse(entry.dataset.name);
const getCheckbox = (entry) => entry.querySelector("input");
const listRejectedNames = () => entries.filter((entry) => getCheckbox(entry).checked).map(getName);
const storageKey = `augctl rejected ${document.body.dataset.run}`;

function applyFilters() {
  const [selection, caseIndex, operation] = ["selection", "case", "operation"].map((id) => getElement(id).value);
  const hasToken = (tokens, token) => !token || tokens.split(" ").includes(token);
  for (const entry of entries) {
    const isSelected = { random: "random" in entry.dataset, rejected: getCheckbox(entry).checked }[selection] ?? true;
    entry.hidden = !(isSelected && hasToken(entry.dataset.cases, caseIndex) && hasToken(entry.dataset.operations, operation));
  }
  const countVisible = (tagName) => entries.filter((entry) => entry.localName === tagName && !entry.hidden).length;
  const listedText = countVisible("tr") ? `, and ${countVisible("tr")} more in the list below them` : "";
  const isFiltered = selection || caseIndex || operation;
  getElement("status").textContent = isFiltered ? `Matching samples: ${countVisible("article")} with images${listedText}.` : "";
}

// Rejections survive a reload, unless the browser denies a local file its storage.
function accessStorage(access) {
  try {
    return access(localStorage);
  } catch {
    return null;
  }
}

function updateRejections() {
  const names = listRejectedNames();
  getElement("save").textContent = `Save ${names.length} rejected`;
  getElement("save").disabled = !names.length;
  accessStorage((storage) => (names.length ? storage.setItem(storageKey, JSON.stringify(names)) : storage.removeItem(storageKey)));
}

function saveRejections() {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(listRejectedNames().map((name) => `${name}\n`), { type: "text/plain" }));
  link.download = "rejected.txt";
  link.click();
}

if (entries.length) {
  const storedNames = new Set(accessStorage((storage) => JSON.parse(storage.getItem(storageKey))));
  for (const entry of entries) {
    getCheckbox(entry).checked = storedNames.has(getName(entry));
    entry.addEventListener("change", updateRejections);
  }
  for (const select of document.querySelectorAll("select")) select.addEventListener("change", applyFilters);
  getElement("save").addEventListener("click", saveRejections);
  updateRejections();
  addEventListener("pageshow", applyFilters); // A browser may restore the filters' values.
}

addEventListener("keydown", (event) => {
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  if (event.key.toLowerCase() === "c" && !hasModifier && event.target.localName !== "select") getElement("contours").click();
});
addEventListener("beforeprint", () => {
  for (const details of document.querySelectorAll("details.printed")) details.open = true;
});
