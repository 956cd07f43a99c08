// The printable record of one incident: its events, and each action with its author and time.

import { createRecordTags } from "../components.js";
import {
  createCell,
  createElement,
  createLink,
  createNumberCell,
  createRow,
  createWrappingCell,
  getElement,
  patchChildren,
  setText,
} from "../dom.js";
import {
  capitalize,
  formatCarriageName,
  formatDate,
  formatDateTime,
  formatDuration,
  formatPercent,
  formatRecordTime,
  formatUtcOffset,
  getTimeZone,
  joinNonEmpty,
  usesArrivalTime,
} from "../formatters.js";
import { createLoader, fetchJson } from "../http_client.js";
import { IncidentControls } from "../incident_controls.js";
import { createIncidentDetails, createIncidentTags, createShoutingTag } from "../incident_details.js";
import { listIncidentGroups } from "../live/incident_groups.js";
import { getCarriageUrl, getCurrentQuery, getIncidentUrl } from "../router.js";
import { state } from "../state.js";

const LOG_ENTRY_FORMATTERS = {
  opened: () => "The alarm reached the control room.",
  reopened: () => "Opened again: the shouting went on, or resumed.",
  contact_lost: (entry) => `Contact lost: ${entry.cause}.`,
  escalated: () => "Escalated: nobody had taken it.",
  taken: () => "Taken.",
  noted: (entry) => `Note: ${entry.text}`,
  closed: (entry) => `Closed as ${entry.verdict}${entry.note ? `: ${entry.note}` : "."}`,
  undone: () => "The last decision was undone.",
  repeated: () => "A further alarm reached the control room.",
  seen: () => "Saw the further alarm.",
  shelved: (entry, { formatAt }) => `Silenced until ${formatAt(entry.until_s)}.`,
  unshelved: (entry) => (entry.author ? "Ended the silence." : "The silence expired."),
  acknowledged: formatTrainVerdict,
  notification: ({ target, event, state: result }) => `${NOTIFICATION_FORMATTERS[result](target)}: ${event}.`,
};

const NOTIFICATION_FORMATTERS = {
  pending: (target) => `Not yet delivered to ${target}`,
  sent: (target) => `Notified ${target}`,
  summarised: (target) => `Notified ${target} in a summary`,
  dropped: (target) => `Never delivered to ${target}`,
};

function formatTrainVerdict({ event_id: eventId, verdict, note }, { events, formatAt }) {
  const event = events.find(({ id }) => id === eventId);
  const subject = event ? `the shouting of ${formatRecordTime(event, formatAt)}` : "the shouting";
  const action = verdict === "withdrawn" ? `Withdrew the verdict on ${subject}` : `Judged ${subject} ${verdict}`;
  return `${action}${note ? `: ${note}` : "."}`;
}

let openIncidentId;
let controls;
const excludedIds = new Set(); // the related incidents that the user has deselected

function createLogRow(entry, context) {
  const description = createWrappingCell(LOG_ENTRY_FORMATTERS[entry.kind](entry, context));
  return createRow(createCell(context.formatAt(entry.at_s)), createCell(entry.author), description);
}

// Inserts each notification before the first step that is later, so that the steps keep their order.
function listLogEntries({ steps, notifications }) {
  const remaining = notifications.map((notification) => ({ ...notification, kind: "notification" }));
  const entries = [];
  for (const step of steps) {
    while (remaining[0]?.at_s < step.at_s) entries.push(remaining.shift());
    entries.push(step);
  }
  return [...entries, ...remaining];
}

function createEventRow(event, { incidentId, formatAt }) {
  const sound = joinNonEmpty([capitalize(event.sound), event.amid && `amid ${event.amid.replaceAll(" ", ", ")}`], " ");
  const hasEnded = event.state === "end" && !event.interrupted;
  const duration = `${hasEnded ? "" : "at least "}${formatDuration(event.duration_s)}`;
  const boxTime = usesArrivalTime(event) && `the box said ${formatDateTime(event.box_at_s)}`;
  const otherId = event.incident !== incidentId && event.incident;
  const otherLink = otherId && createElement("small", {}, createLink(getIncidentUrl(otherId), `Incident ${otherId}`));
  return createElement(
    "tr",
    { class: event.incident === incidentId ? "" : "nearby" },
    createCell(formatRecordTime(event, formatAt), boxTime && createElement("small", {}, boxTime)),
    createCell(event.carriage),
    createCell(event.microphone),
    createCell(...createRecordTags(event), otherLink),
    createCell(sound),
    createNumberCell(duration),
    createNumberCell(formatPercent(event.confidence)),
    createNumberCell(event.level_dbfs?.toFixed(0)),
    createWrappingCell(joinNonEmpty([event.next_stop, event.position], " · ")),
  );
}

// Returns the distinct UTC offsets of the times in the record of `incident`.
function listUtcOffsets({ events, steps }) {
  return [...new Set([...events, ...steps].map((row) => formatUtcOffset(row.at_s)))];
}

function formatFootnote({ number: incidentId, events }, utcOffsets) {
  const sentences = [
    `Times are in ${getTimeZone()} (${utcOffsets.join(" and ")}).`,
    events.some(usesArrivalTime) &&
      "The box's clock was not synchronised: ≈ marks an estimate, and ≤ the latest possible time.",
    events.some((event) => event.incident !== incidentId) && "Grey rows are not part of this incident.",
    "No audio is recorded.",
  ];
  return joinNonEmpty(sentences, " ");
}

function createRelatedItem(other) {
  const link = createLink(getIncidentUrl(other.number), `Incident ${other.number}, carriage ${other.carriage}`);
  const checkbox = createElement("input", { type: "checkbox", value: other.number });
  checkbox.checked = !excludedIds.has(other.number);
  const label = createElement("label", {}, checkbox, " Handle it with this one");
  return createElement("p", {}, link, " had an alarm at the same time. ", createShoutingTag(other), label);
}

// As on the live page, one action applies to all the incidents that report the same sound, unless they are deselected.
function renderControls(incident) {
  const isSame = (member) => member.number === incident.number;
  const group = listIncidentGroups().find((members) => members.some(isSame)) ?? [];
  const others = group.filter((member) => !isSame(member));
  controls.setIncident(incident, [incident, ...others.filter((other) => !excludedIds.has(other.number))]);
  patchChildren(getElement("incident-related"), others.map(createRelatedItem));
  getElement("incident-related").onchange = ({ target }) => {
    excludedIds[target.checked ? "delete" : "add"](Number(target.value));
    renderControls(incident);
  };
}

function renderIncident(incident) {
  const title = `Incident ${incident.number} · ${formatCarriageName(incident)} · ${formatDate(incident.at_s)}`;
  const timelineLink = createLink(getCarriageUrl(incident, { around_s: Math.round(incident.at_s) }), "Timeline");
  const utcOffsets = listUtcOffsets(incident);
  const formatAt = (atS) => formatDateTime(atS, utcOffsets.length > 1 ? { hasOffset: true } : {});
  const context = { incidentId: incident.number, events: incident.events, formatAt };
  const logRows = listLogEntries(incident).map((entry) => createLogRow(entry, context));
  const eventRows = incident.events.map((event) => createEventRow(event, context));
  renderControls(incident);
  patchChildren(getElement("incident-title"), title.split(/(?<= · )/).map((part) => createElement("span", {}, part)));
  patchChildren(getElement("incident-tags"), [...createIncidentTags(incident), timelineLink]);
  patchChildren(getElement("incident-details"), createIncidentDetails(incident));
  patchChildren(getElement("incident-log"), logRows);
  patchChildren(getElement("incident-events"), eventRows);
  setText(getElement("incident-footnote"), formatFootnote(incident, utcOffsets));
  const mergeNote = `Incident ${openIncidentId} has become part of this one.`;
  setText(getElement("incident-state"), incident.number === Number(openIncidentId) ? "" : mergeNote);
  getElement("incident-record").hidden = false;
}

const loadIncident = createLoader(renderIncident, (error) =>
  setText(getElement("incident-state"), `Cannot load the incident: ${error.message}.`),
);

export function openIncident({ number: incidentId = "" }) {
  if (incidentId !== openIncidentId) {
    getElement("incident-record").hidden = true;
    patchChildren(getElement("incident-title"), [createElement("span", {}, `Incident ${incidentId}`)]);
    excludedIds.clear();
    controls = new IncidentControls(() => openIncident(getCurrentQuery()));
    getElement("incident-controls").replaceChildren(controls.element);
  }
  openIncidentId = incidentId;
  return loadIncident(() => fetchJson(`incidents/${Number(incidentId)}`));
}

getElement("print").onclick = () => print();
onbeforeprint = () => {
  const time = formatDateTime(state.now_s, { hasOffset: true });
  setText(getElement("print-footer"), `Printed on ${time} by ${state.user?.name} from ${location.href}`);
};
