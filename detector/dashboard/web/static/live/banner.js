// The banner: a summary that is legible from across the control room.

import { setAlarmSound } from "../alarm_sound.js";
import { getElement, setText } from "../dom.js";
import { FAULT_LABELS, MINUTE_S, formatCarriageName, formatCount, formatTime, joinNonEmpty } from "../formatters.js";
import { getMostUrgent } from "../incident_status.js";
import { state } from "../state.js";
import { countUnlistedIncidents, listOpenIncidents } from "./incident_groups.js";

const MAX_URGENT_AGE_S = 2 * MINUTE_S; // an alarm that a short tunnel delayed is still urgent

// Each get*Banner function returns [banner state, headline, subline], or a falsy value if it does not apply.

function getDisconnectedBanner() {
  if (state.isLoginRequired) return ["disconnected", "✕ Not logged in", "Alarms cannot appear until someone logs in"];
  if (state.isDisconnected) {
    const staleNote = state.now_s ? `What is shown dates from ${formatTime(state.now_s)}.` : "";
    return ["disconnected", "✕ No connection to the server", `New alarms cannot appear. ${staleNote}`];
  }
  const { broker } = state.problems;
  return broker && ["disconnected", "✕ The server has lost the broker", `New alarms cannot appear: ${broker}`];
}

const isUrgent = ({ late, at_s: atS, duration_s: durationS }) =>
  !late || state.now_s - atS - durationS < MAX_URGENT_AGE_S;

// `waitingGroups` are in descending order of urgency. An escalation does not keep a newer alarm out of the subline.
function getAlarmBanner(waitingGroups) {
  if (!waitingGroups.length) return null;
  const escalated = waitingGroups.find((group) => getMostUrgent(group).is_escalated);
  const urgent = waitingGroups.filter((group) => group.some(isUrgent));
  const newer = urgent.find((group) => !getMostUrgent(group).is_escalated);
  const suffix = countUnlistedIncidents() ? " and more" : "";
  const countText = formatCount(waitingGroups.length, urgent.length ? "alarm" : "late alarm") + suffix;
  const newerName = newer && formatCarriageName(newer[0]);
  if (escalated)
    return ["escalated", `▲ ${countText}, unattended`, joinNonEmpty([formatCarriageName(escalated[0]), newerName], "; new: ")];
  if (newer) return ["alarm", `▲ ${countText}`, newerName];
  return ["fault", `△ ${countText}`, formatCarriageName(waitingGroups[0][0])];
}

function getInProgressBanner() {
  const ongoing = [...state.incidents.values()].find((incident) => incident.shouting === "going_on");
  if (ongoing) return ["in-progress", "● Shouting goes on", formatCarriageName(ongoing)];
  const open = listOpenIncidents();
  if (!open.length) return null;
  const subline = `${formatCarriageName(open[0])}, ${open[0].shelved_until_s ? "silenced" : `with ${open[0].taken_by}`}`;
  return ["in-progress", `${formatCount(open.length, "incident")} in hand`, subline];
}

function getFaultBanner({ faultyBoxes, flaggedTrains, offlineTrains, listeningCount }) {
  if (state.problems.storage) return ["fault", "△ The server's disk needs attention", "No open alarms"];
  if (state.alerts_lost)
    return ["fault", `△ ${formatCount(state.alerts_lost, "alert")} lost`, "An alarm may have been missed"];
  if (state.problems.internal) return ["fault", "△ The server had an internal error", "No open alarms"];
  if (faultyBoxes.length)
    return ["fault", `△ ${formatCount(faultyBoxes.length, "carriage")} to check`, "No open alarms"];
  if (state.problems.notifications) return ["fault", "△ Notifications are failing", "No open alarms"];
  const trains = listeningCount ? flaggedTrains : offlineTrains;
  return trains.length && ["fault", `△ ${formatCount(trains.length, "train")} out of contact`, "No open alarms"];
}

function getIdleBanner({ listeningCount }) {
  if (!state.carriages.size) return ["waiting", "No carriages yet", "Connected to the broker, and waiting for a box"];
  return ["ok", "✓ All calm", `${formatCount(listeningCount, "carriage")} listening`];
}

function formatWarnings({ faultyBoxes, offlineTrains, quietBoxes }) {
  const { storage, notifications, publishing, internal, credentials, clock: hasClockSkew } = state.problems;
  const boxesByHealth = Map.groupBy(faultyBoxes, (box) => box.health);
  const faults = [...FAULT_LABELS.keys()].filter((health) => boxesByHealth.has(health));
  const warnings = [
    storage && `the history may not be saved: ${storage}`,
    hasClockSkew && "the server's clock disagrees with the boxes'",
    publishing,
    internal,
    faults.map((health) => `${boxesByHealth.get(health).length} ${health}`).join(", "),
    notifications,
    quietBoxes.length && `${quietBoxes.length} quiet`,
    state.alerts_missing && `asking again for ${formatCount(state.alerts_missing, "alert")}`,
    offlineTrains.length && `${formatCount(offlineTrains.length, "train")} off`,
    state.skipped && `${formatCount(state.skipped, "unreadable message")} skipped`,
    !listOpenIncidents().length && credentials, // it lasts for months, and must not distract from an alarm
  ];
  return joinNonEmpty(warnings, " · ");
}

function getSoundPattern(bannerState, waiting) {
  if (waiting.length) return waiting.some((incident) => incident.is_escalated) ? "escalated" : "alarm";
  const hasEverConnected = state.now_s > 0;
  return bannerState === "disconnected" && hasEverConnected ? "disconnected" : null;
}

export function renderBanner(fleetSummary, incidentGroups) {
  const waiting = [...state.incidents.values()].filter((incident) => incident.is_waiting);
  const [bannerState, headline, subline] =
    getDisconnectedBanner() ||
    getAlarmBanner(incidentGroups.filter((group) => getMostUrgent(group).is_waiting)) ||
    getInProgressBanner() ||
    getFaultBanner(fleetSummary) ||
    getIdleBanner(fleetSummary);
  const fullSubline = joinNonEmpty([subline, bannerState !== "disconnected" && formatWarnings(fleetSummary)], " — ");
  document.body.dataset.state = bannerState;
  getElement("banner").dataset.state = bannerState;
  getElement("banner").title = fullSubline;
  setText(getElement("headline"), headline);
  setText(getElement("subline"), fullSubline);
  document.title = `${headline} · Shout detector`;
  const alarmKeys = waiting.map((incident) => `${incident.number}/${incident.alert_count}`);
  setAlarmSound(getSoundPattern(bannerState, waiting), alarmKeys);
}
