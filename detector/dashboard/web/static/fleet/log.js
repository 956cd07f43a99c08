// The fleet's change log, with the state of each change in each carriage.

import { createTag } from "../components.js";
import {
  createCell,
  createElement,
  createRow,
  createWrappingCell,
  getElement,
  patchKeyedChildren,
  setText,
} from "../dom.js";
import { formatDateTime, formatShortName } from "../formatters.js";
import { createLoader, fetchJson } from "../http_client.js";
import { openRevertDialog, openTargetsDialog } from "./actions.js";

const PAGE_SIZE = 50;
const TAG_CLASS_BY_STATE = { applied: "online", pending: "silent", refused: "deaf", superseded: "" };

let entries = [];
let requestedCount = PAGE_SIZE;

export const createChangeTag = (state, text = state) => createTag(TAG_CLASS_BY_STATE[state], text);

function createEntryRow(entry) {
  const states = Object.keys(TAG_CLASS_BY_STATE).filter((state) => entry[state]);
  const createAction = (name, label) => states.length > 0 && createElement("button", { "data-action": name }, label);
  return createElement(
    "tr",
    { "data-key": entry.number },
    createCell(entry.number),
    createCell(formatDateTime(entry.at_s)),
    createCell(entry.author),
    createWrappingCell(entry.description),
    createCell(...states.map((state) => createChangeTag(state, `${entry[state]} ${state}`))),
    createCell(createAction("details", "Details"), " ", createAction("revert", "Go back")),
  );
}

function createTargetRow(target) {
  const stateCell = createCell(createChangeTag(target.state));
  return createRow(createCell(formatShortName(target)), stateCell, createWrappingCell(target.reason));
}

const renderError = (error) => setText(getElement("log-state"), `Cannot load the log: ${error.message}.`);

const loadEntries = createLoader((result) => {
  entries = result;
  patchKeyedChildren(getElement("fleet-log"), entries.map(createEntryRow));
  getElement("older-changes").hidden = entries.length < requestedCount;
  setText(getElement("log-state"), entries.length ? "" : "Nothing has been changed yet.");
}, renderError);

async function fetchEntries() {
  const result = await fetchJson("fleet/log");
  for (let count = PAGE_SIZE; count < requestedCount && result.length === count; count += PAGE_SIZE)
    result.push(...(await fetchJson("fleet/log", { before: result.at(-1).number })));
  return result;
}

export const refreshLog = () => loadEntries(fetchEntries);

getElement("fleet-log").onclick = ({ target }) => {
  const entry = entries.find(({ number }) => String(number) === target.closest("tr").dataset.key);
  const showTargets = ({ targets }) => openTargetsDialog(entry, targets.map(createTargetRow));
  if (target.dataset.action === "revert") openRevertDialog(entry, refreshLog);
  if (target.dataset.action === "details") fetchJson(`fleet/log/${entry.number}`).then(showTargets, renderError);
};
getElement("older-changes").onclick = () => {
  requestedCount += PAGE_SIZE;
  refreshLog();
};
