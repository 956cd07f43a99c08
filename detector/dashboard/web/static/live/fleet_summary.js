// Groups the fleet by health. A train with no reachable box counts as one offline train, and not as several faults.

import { FAULT_LABELS, MINUTE_S } from "../formatters.js";
import { state } from "../state.js";

const PARKED_AFTER_S = 10 * MINUTE_S; // longer than any tunnel
const FAULT_ORDER = [...FAULT_LABELS.keys()];

let cachedGroups = { faultyBoxes: [], offlineTrains: [], quietBoxes: [], listeningCount: 0 };

const isReachable = (box) => ["online", "degraded", "deaf"].includes(box.health);

// A reachable box reports the end of its quiet period itself.
export const isQuiet = (box) => Boolean(box.quiet_until_s) && (isReachable(box) || box.quiet_until_s > state.now_s);

const summarizeOfflineTrain = ([train, boxes]) => ({
  train,
  boxes,
  sinceS: Math.max(...boxes.map((box) => box.since_s)),
  isMissing: boxes.every((box) => box.health === "missing"),
  isShutDown: boxes.every((box) => box.health === "stopped"),
});

function groupBoxes() {
  const boxes = [...state.carriages.values()];
  const onlineTrains = new Set(boxes.filter(isReachable).map((box) => box.train));
  const offlineBoxes = boxes.filter((box) => !onlineTrains.has(box.train));
  return {
    faultyBoxes: boxes
      .filter((box) => FAULT_LABELS.has(box.health) && onlineTrains.has(box.train))
      .sort((a, b) => FAULT_ORDER.indexOf(a.health) - FAULT_ORDER.indexOf(b.health) || b.since_s - a.since_s),
    offlineTrains: [...Map.groupBy(offlineBoxes, (box) => box.train)]
      .map(summarizeOfflineTrain)
      .sort((a, b) => b.sinceS - a.sinceS),
    quietBoxes: boxes.filter((box) => box.quiet_until_s),
    listeningCount: boxes.filter((box) => ["online", "degraded"].includes(box.health)).length,
  };
}

// Returns the groups, and as `flaggedTrains` the offline trains that are missing or have recently lost contact.
export function summarizeFleet() {
  if (state.changedCarriageKeys.size) cachedGroups = groupBoxes();
  const { quietBoxes, offlineTrains } = cachedGroups;
  const isFlagged = (train) => train.isMissing || (!train.isShutDown && state.now_s - train.sinceS < PARKED_AFTER_S);
  return { ...cachedGroups, quietBoxes: quietBoxes.filter(isQuiet), flaggedTrains: offlineTrains.filter(isFlagged) };
}
