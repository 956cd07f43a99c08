// The Fleet view: a table of all boxes, in which a supervisor selects the targets of an action.

import { createCarriageLink, createHealthTag, createTag } from "../components.js";
import {
  createCell,
  createElement,
  createNumberCell,
  createRow,
  createWrappingCell,
  debounce,
  getElement,
  patchChildren,
  setText,
} from "../dom.js";
import { formatCount, formatDate, formatTime, joinNonEmpty } from "../formatters.js";
import { createLoader, fetchJson, uploadFile } from "../http_client.js";
import { saveQuery } from "../router.js";
import { filterTargets, openActionDialog, openSuggestionDialog } from "./actions.js";
import { createChangeTag, refreshLog } from "./log.js";
import { refreshNotifications } from "./notifications.js";

const PAGE_SIZE = 100;
const HASH_PREFIX_LENGTH = 8;
const LARGE_FLEET_REFRESH_INTERVAL_MS = 10000;

const selectedNames = new Set();
let boxes = [];
let visibleCount = PAGE_SIZE;
let loadedAtMs = 0;
let isOutdated = false;

const getAttentionKeyword = () => (getElement("attention-only").checked ? "attention" : "");
const createCaption = (text) => text && createElement("small", {}, text);

function createSettingsCell(box) {
  const quietTag = box.quiet_until && createTag("quiet-period", `☾ Quiet until ${formatTime(box.quiet_until)}`);
  const localOnlyNote = box.box && !box.remote_control && "remote control is off";
  return createWrappingCell(quietTag, createCaption(box.settings), createCaption(localOnlyNote));
}

function createVersionsCell(box) {
  const model = joinNonEmpty([box.model, box.model_sha256.slice(0, HASH_PREFIX_LENGTH)], " · ");
  const certificate = box.certificate_expires && `certificate to ${formatDate(box.certificate_expires)}`;
  const captions = [box.model_name, box.software && `software ${box.software}`, certificate];
  return createWrappingCell(model, ...captions.map(createCaption));
}

function createSelfTestCell(box) {
  const [outcome, ...details] = box.self_test.split(": ");
  const isProblem = outcome !== "passed" && !outcome.startsWith("waiting");
  const result = outcome && createElement("span", isProblem ? { class: "error" } : {}, outcome);
  const captions = [details.join(": "), box.self_test_time && formatTime(box.self_test_time)];
  return createWrappingCell(result, ...captions.map(createCaption));
}

function createBoxRow(box) {
  const changeTag = box.change && createChangeTag(box.change_state, `${box.change_state}, no. ${box.change}`);
  const rate = box.false_alarms_per_hour;
  const rateCaption = rate !== null && `${box.false_alarms} in ${box.listening_hours.toFixed(1)} h`;
  return createRow(
    createCell(createElement("input", { type: "checkbox", "aria-label": `Select ${box.name}`, "data-name": box.name })),
    createCell(createCarriageLink(box), createCaption(box.box && `box ${box.box.slice(0, HASH_PREFIX_LENGTH)}`)),
    createWrappingCell(createHealthTag(box.health), createCaption(box.problems), createCaption(box.remarks)),
    createVersionsCell(box),
    createSettingsCell(box),
    createWrappingCell(changeTag, createCaption(box.change_reason)),
    createSelfTestCell(box),
    createNumberCell(rate?.toFixed(2), createCaption(rateCaption)),
  );
}

const getTargets = (action) =>
  filterTargets(
    action,
    boxes.filter((box) => selectedNames.has(box.name)),
  );

function renderSelection() {
  for (const checkbox of getElement("boxes").querySelectorAll("input"))
    checkbox.checked = selectedNames.has(checkbox.dataset.name);
  getElement("select-all").checked = selectedNames.size > 0 && selectedNames.size === boxes.length;
  setText(getElement("selection"), `${selectedNames.size} of ${formatCount(boxes.length, "carriage")} selected`);
  for (const button of getElement("fleet-actions").querySelectorAll("button")) {
    const targetCount = isOutdated ? 0 : getTargets(button.dataset.action).length;
    button.disabled = button.dataset.action === "suggest" ? targetCount !== 1 : !targetCount;
  }
}

// Renders `matchingBoxes` and deselects all others, so that no action reaches a box that the filter hides.
function renderBoxes(matchingBoxes) {
  boxes = matchingBoxes;
  const names = new Set(boxes.map((box) => box.name));
  for (const name of selectedNames) if (!names.has(name)) selectedNames.delete(name);
  patchChildren(getElement("boxes"), boxes.slice(0, visibleCount).map(createBoxRow));
  getElement("more-boxes").hidden = boxes.length <= visibleCount;
  setText(getElement("fleet-state"), boxes.length ? "" : "No box matches.");
  renderSelection();
}

function setOutdated(value) {
  isOutdated = value;
  getElement("inventory").classList.toggle("outdated", value);
}

// A failed request keeps the rows and the selection, and disables the actions until one succeeds.
const loadBoxes = createLoader(
  (matchingBoxes) => {
    setOutdated(false);
    renderBoxes(matchingBoxes);
  },
  (error) => {
    setOutdated(true);
    renderSelection();
    setText(getElement("fleet-state"), `Cannot list the boxes: ${error.message}. The rows may be out of date.`);
  },
);

function loadFleet() {
  const query = { find: joinNonEmpty([getElement("find-box").value, getAttentionKeyword()], " ") };
  loadedAtMs = performance.now();
  getElement("export-boxes").href = `api/fleet/inventory.csv?${new URLSearchParams(query)}`;
  return Promise.all([loadBoxes(() => fetchJson("fleet/inventory", query)), refreshLog(), refreshNotifications()]);
}

const scheduleLoad = debounce(loadFleet);

export function refreshFleet() {
  const isDue = boxes.length <= PAGE_SIZE || performance.now() - loadedAtMs > LARGE_FLEET_REFRESH_INTERVAL_MS;
  return isDue ? loadFleet() : Promise.all([refreshLog(), refreshNotifications()]);
}

const saveFilters = () => saveQuery({ find: getElement("find-box").value, only: getAttentionKeyword() });

export function openFleet({ find = "", only, suggest }) {
  getElement("find-box").value = find;
  getElement("attention-only").checked = Boolean(only);
  saveFilters();
  loadFleet();
  if (suggest) openSuggestionDialog(suggest, loadFleet);
}

getElement("find-box").oninput = getElement("attention-only").onchange = () => {
  saveFilters();
  visibleCount = PAGE_SIZE;
  scheduleLoad();
};
getElement("boxes").onchange = ({ target }) => {
  selectedNames[target.checked ? "add" : "delete"](target.dataset.name);
  renderSelection();
};
getElement("select-all").onchange = ({ target }) => {
  selectedNames.clear();
  if (target.checked) for (const box of boxes) selectedNames.add(box.name);
  renderSelection();
};
getElement("more-boxes").onclick = () => {
  visibleCount += PAGE_SIZE;
  renderBoxes(boxes);
};
getElement("fleet-actions").onclick = ({ target }) => {
  const { action } = target.dataset;
  if (action) openActionDialog(action, getTargets(action), loadFleet);
};
getElement("choose-roster").onclick = () => getElement("roster").click();
getElement("roster").onchange = async ({ target }) => {
  try {
    const entry = await uploadFile("fleet/roster", target.files[0]);
    setText(getElement("roster-state"), `Saved a ${entry.description}.`);
    loadFleet();
  } catch (error) {
    setText(getElement("roster-state"), `Not saved: ${error.message}.`);
  }
  target.value = "";
};
