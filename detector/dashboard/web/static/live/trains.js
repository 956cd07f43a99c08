// The fleet map: a row for each train and a tile for each carriage. Offline trains are grouped below the others.

import { createElement, createLink, getElement, getPinnedChildren, reconcileChildren, setText } from "../dom.js";
import {
  ALARM_LABELS,
  FAULT_LABELS,
  PHASE_LABELS,
  QUIET_LABELS,
  compareNames,
  foldText,
  formatCarriageName,
  formatCount,
  getCarriageKey,
  getPhaseLabels,
} from "../formatters.js";
import { getCarriageUrl } from "../router.js";
import { state } from "../state.js";
import { isQuiet } from "./fleet_summary.js";

const MIN_COMPACT_CARRIAGE_COUNT = 120;
const URGENCY = { alarm: 2, fault: 1 };

const rowByTrain = new Map();
let sortedRows = null; // a cache, which adding or removing a row invalidates
let highlightedKeys = []; // the carriages that were last rendered as alarmed or quiet

function ensureRow(train) {
  if (!rowByTrain.has(train)) {
    const tileContainer = createElement("div", { class: "cars" });
    const attributes = { class: "train", role: "group", "aria-label": `Train ${train}` };
    const element = createElement("div", attributes, createElement("b", {}, train), tileContainer);
    rowByTrain.set(train, { train, element, tileContainer, tiles: new Map() });
    sortedRows = null;
  }
  return rowByTrain.get(train);
}

function ensureTile(box) {
  const row = ensureRow(box.train);
  if (!row.tiles.has(box.carriage)) {
    row.tiles.set(box.carriage, createLink(getCarriageUrl(box)));
    const tiles = [...row.tiles].sort(([a], [b]) => compareNames(a, b)).map(([, tile]) => tile);
    for (const tile of tiles) tile.tabIndex = tile === tiles[0] ? 0 : -1; // the arrow keys reach the others
    reconcileChildren(row.tileContainer, tiles);
  }
  return row.tiles.get(box.carriage);
}

// Returns [CSS class, symbol, label].
function getTileStyle(box, hasAlarm) {
  if (hasAlarm) return ["alarm", ...ALARM_LABELS];
  if (FAULT_LABELS.has(box.health)) return [box.health, ...FAULT_LABELS.get(box.health)];
  return isQuiet(box) ? ["quiet-period", ...QUIET_LABELS] : ["online", ...getPhaseLabels(box.phase)];
}

function renderTile(box, hasAlarm) {
  const tile = ensureTile(box);
  const [className, symbol, label] = getTileStyle(box, hasAlarm);
  const title = `${formatCarriageName(box)}: ${label}`;
  if (tile.title === title) return;
  Object.assign(tile, { title, ariaLabel: title, className: `car ${className}` });
  const carriage = createElement("b", {}, box.carriage);
  tile.replaceChildren(carriage, createElement("i", {}, symbol), createElement("span", {}, label));
}

function removeTile(carriageKey) {
  const [train, carriage] = carriageKey.split("/");
  const row = rowByTrain.get(train);
  row?.tiles.get(carriage)?.remove();
  row?.tiles.delete(carriage);
  if (row?.tiles.size === 0) {
    row.element.remove();
    rowByTrain.delete(train);
    sortedRows = null;
  }
}

// Distributes `rows` between the online and the offline group. Pinned rows stay where they are.
function layOutRows(rows, offlineTrainNames) {
  const groups = [getElement("trains"), getElement("offline-trains")];
  const pinnedByGroup = new Map(groups.map((group) => [group, getPinnedChildren(group)]));
  const allPinned = new Set([...pinnedByGroup.values()].flat());
  for (const [group, pinned] of pinnedByGroup) {
    const isOffline = group.id === "offline-trains";
    const movable = rows.filter((row) => offlineTrainNames.has(row.train) === isOffline && !allPinned.has(row.element));
    reconcileChildren(group, [...pinned, ...movable.map((row) => row.element)]);
  }
}

export function renderTrains({ faultyBoxes, offlineTrains, quietBoxes }) {
  const activeIncidents = [...state.incidents.values()].filter(
    (incident) => incident.stage !== "closed" || incident.shouting === "going_on",
  );
  const alarmedKeys = new Set(activeIncidents.map(getCarriageKey));
  const previousKeys = highlightedKeys;
  highlightedKeys = [...alarmedKeys, ...quietBoxes.map(getCarriageKey)];
  for (const key of [...state.changedCarriageKeys, ...previousKeys, ...highlightedKeys]) {
    if (state.carriages.has(key)) renderTile(state.carriages.get(key), alarmedKeys.has(key));
    else removeTile(key);
  }

  // A small fleet is sorted by name alone. In a large one, trains with an alarm or a fault come first.
  sortedRows ??= [...rowByTrain.values()].sort((a, b) => compareNames(a.train, b.train));
  const isCompact = state.carriages.size >= MIN_COMPACT_CARRIAGE_COUNT;
  const searchText = foldText(getElement("find-train").value);
  const rows = sortedRows.filter((row) => !searchText || foldText(row.train).includes(searchText));
  const urgencyByTrain = new Map([
    ...faultyBoxes.map((box) => [box.train, URGENCY.fault]),
    ...activeIncidents.map((incident) => [incident.train, URGENCY.alarm]),
  ]);
  const getUrgency = ({ train }) => urgencyByTrain.get(train) ?? 0;
  if (isCompact) rows.sort((a, b) => getUrgency(b) - getUrgency(a));
  const offlineWithoutAlarm = offlineTrains.filter((train) => getUrgency(train) !== URGENCY.alarm);
  layOutRows(rows, new Set(offlineWithoutAlarm.map(({ train }) => train)));
  renderOfflineGroup(!isCompact || searchText !== "");

  const emptyText = rowByTrain.size ? "No train has such a name." : "No box has reported to this broker yet.";
  setText(getElement("no-trains"), rows.length ? "" : emptyText);
  getElement("live").classList.toggle("compact", isCompact);
}

// Applies `shouldOpen` only when it changes, so that the group otherwise stays as the operator left it.
function renderOfflineGroup(shouldOpen) {
  const group = getElement("offline-group");
  const trainCount = getElement("offline-trains").children.length;
  if (group.dataset.shouldOpen !== String(shouldOpen)) group.open = shouldOpen;
  group.dataset.shouldOpen = shouldOpen;
  group.hidden = !trainCount;
  setText(group.firstElementChild, `${formatCount(trainCount, "train")} off or out of reach`);
}

for (const [symbol, label] of [...PHASE_LABELS.values(), ALARM_LABELS, QUIET_LABELS, ...FAULT_LABELS.values()])
  getElement("legend").append(createElement("span", {}, `${symbol} ${label}`));
getElement("fleet-map").onkeydown = (event) => {
  const sibling = { ArrowRight: "nextElementSibling", ArrowLeft: "previousElementSibling" }[event.key];
  if (event.target.matches(".car")) event.target[sibling]?.focus();
};
