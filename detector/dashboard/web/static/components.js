// Small elements that several views share.

import { createElement, createLink, createMutedText } from "./dom.js";
import {
  ALARM_LABELS,
  QUIET_LABELS,
  formatDuration,
  formatPercent,
  formatRecordTime,
  formatShortName,
  formatVerdict,
  getHealthLabels,
  getIncidentId,
  isIncident,
} from "./formatters.js";
import { getCarriageUrl, getIncidentUrl } from "./router.js";

export const createTag = (className, text) => createElement("span", { class: `tag ${className}` }, text);
export const createHealthTag = (health) => createTag(health, getHealthLabels(health).slice(0, 2).join(" "));
export const createQuietTag = () => createTag("quiet-period", QUIET_LABELS.join(" "));
export const createCarriageLink = (box) => createLink(getCarriageUrl(box), formatShortName(box));
export const createNoteInput = (attributes = {}) =>
  createElement("input", { maxlength: 500, placeholder: "Note", "aria-label": "Note", ...attributes });

export function createHealthSummary(box) {
  const hasProblems = ["deaf", "degraded", "lost"].includes(box.health) && box.problems.length;
  const description = hasProblems ? box.problems.join("; ") : getHealthLabels(box.health)[2];
  return [createHealthTag(box.health), createMutedText(description)];
}

function createSeverityTag(record) {
  if (record.test) return createTag("test", "Test");
  if (record.quiet) return createQuietTag();
  return record.severity === "alarm" ? createTag("alarm", ALARM_LABELS.join(" ")) : createTag("", "Notice");
}

export const createRecordTags = (record) => [createSeverityTag(record), record.late ? createTag("late", "Late") : null];

// Creates the list item for `record`, which is an event or an incident.
export function createRecordItem(record) {
  const incidentId = getIncidentId(record);
  const verdict = record.verdict && `${formatVerdict(record.verdict)}${record.note && `: ${record.note}`}`;
  return createElement(
    "li",
    { "data-key": `${isIncident(record)}${record.number}` },
    createElement("time", {}, formatRecordTime(record)),
    incidentId ? createLink(getIncidentUrl(incidentId), formatShortName(record)) : createCarriageLink(record),
    ...createRecordTags(record),
    createMutedText(verdict || `${formatDuration(record.duration_s)}, ${formatPercent(record.confidence)}`),
  );
}
