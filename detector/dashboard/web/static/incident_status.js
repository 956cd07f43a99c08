// Describes the handling of incidents: who has them, how long they have waited, and the latest remark.

import { formatDuration, formatTime, joinNonEmpty } from "./formatters.js";
import { state } from "./state.js";

export const isOwnIncident = (incident) =>
  incident.stage === "taken" && incident.taken_by.replace(" (not verified)", "") === state.user?.name;

// Returns the member of `group` that most needs attention.
export const getMostUrgent = (group) =>
  group.find((incident) => incident.is_escalated) ?? group.find((incident) => incident.is_waiting) ?? group[0];

function formatWaiting(incident) {
  const waitTime = `waiting ${formatDuration(Math.round(state.now_s - incident.waiting_since_s))}`;
  const owner = incident.stage === "taken" && !isOwnIncident(incident) ? ` for ${incident.taken_by}` : "";
  if (incident.is_escalated) return `Escalated: ${waitTime}${owner}`;
  if (incident.stage === "taken") return `More shouting: ${waitTime}${owner}`;
  return `${incident.overridden_verdict ? "Open again" : "New"}: ${waitTime}`;
}

function formatDecision({ stage, verdict, operator, taken_by: takenBy }) {
  if (stage === "closed") return verdict ? `Closed as ${verdict}${operator && ` by ${operator}`}` : "Verdict withdrawn";
  return stage === "taken" && `Taken by ${takenBy}`;
}

export function formatStage(incident) {
  if (incident.is_waiting) return formatWaiting(incident);
  const silence = incident.shelved_until_s && `Silenced until ${formatTime(incident.shelved_until_s)}`;
  return joinNonEmpty([formatDecision(incident), silence], ". ");
}

function listMessages({ note, operator, judged_s: closedAtS, last_note: lastNote, overridden_verdict: overridden }) {
  const messages = [
    note && { atS: closedAtS, text: `${operator}: ${note}` },
    lastNote && { atS: lastNote.at_s, text: `${lastNote.author}: ${lastNote.text}` },
  ];
  if (overridden && !closedAtS) {
    const { author, verdict, at_s: atS, note: reason } = overridden;
    const text = `It went on after ${author} closed it as ${verdict} at ${formatTime(atS)}${reason ? `: ${reason}` : "."}`;
    messages.unshift({ atS, text });
  }
  return messages.filter(Boolean);
}

// Returns the latest note or override in `group` as { atS, text }, or undefined.
export const getLatestMessage = (group) => group.flatMap(listMessages).sort((a, b) => b.atS - a.atS)[0];
