// The read-only details of an incident, for its card and its page.

import { createHealthTag, createTag } from "./components.js";
import { createDefinition, createElement, createLink, createSvgElement } from "./dom.js";
import {
  FAULT_LABELS,
  capitalize,
  compareNames,
  formatCount,
  formatDate,
  formatDuration,
  formatPercent,
  formatRecordTime,
  formatTimeOfDay,
  formatUtcOffset,
  getCarriageKey,
  getPhaseLabels,
  isUndated,
  joinNonEmpty,
} from "./formatters.js";
import { isAmbiguousTime } from "./local_time.js";
import { state } from "./state.js";

const DEFAULT_MICROPHONE = "main";
const PLOT = { width: 120, height: 30, scoreCount: 60 };
const SHOUTING_TAGS = new Map([
  ["going_on", ["alarm", "● Going on"]],
  ["ended", ["", "Ended"]],
  ["unknown", ["unknown", "Contact lost, outcome unknown"]],
]);

function createScorePlot(scores) {
  const barWidth = PLOT.width / PLOT.scoreCount;
  const left = PLOT.width - scores.length * barWidth;
  const bars = scores.map((score) => `V${(PLOT.height * (1 - score)).toFixed(1)}h${barWidth}`).join("");
  const attributes = { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, preserveAspectRatio: "none", class: "scores" };
  return createSvgElement(
    "svg",
    { ...attributes, role: "img", "aria-label": "The shout score over the last half minute heard" },
    createSvgElement("path", { d: `M${left} ${PLOT.height}${bars}V${PLOT.height}Z` }),
  );
}

function createScoreDefinition({ scores, confidence }) {
  if (!scores.length) return createDefinition("Confidence", formatPercent(confidence));
  const term = createElement("dt", {}, `Score ${formatPercent(confidence)}`);
  return createElement("div", {}, term, createElement("dd", {}, createScorePlot(scores)));
}

function createLocationDefinition({ next_stop: nextStop, position, environment }) {
  const phase = getPhaseLabels(environment).join(" ");
  if (nextStop) return createDefinition("Next stop", nextStop, phase);
  if (position) return createDefinition("Position", ...position.split(" ")); // one line for each coordinate
  return createDefinition("Train was", phase);
}

// The date and the UTC offset go into the term, so that the time of day always fits.
function createTimeDefinition(incident) {
  const { at_s: atS } = incident;
  const date = formatDate(atS);
  const term = [date === formatDate(state.now_s) ? "Time" : date, isAmbiguousTime(atS) && formatUtcOffset(atS)];
  const time = formatRecordTime(incident, (unixS) => formatTimeOfDay(unixS, { hasOffset: false }));
  const age = `${isUndated(incident) ? "≥ " : ""}${formatDuration(Math.round(state.now_s - atS))} ago`;
  return createDefinition(joinNonEmpty(term, " "), time, age);
}

export function createIncidentDetails(incident) {
  const background = incident.amid.length ? `amid ${incident.amid.join(", ")}` : "";
  const neighbours = incident.neighbours.toSorted(compareNames).join(", ");
  return [
    createTimeDefinition(incident),
    createDefinition("Sound", capitalize(incident.sound || "shout"), background),
    createScoreDefinition(incident),
    createDefinition("Duration", formatDuration(incident.duration_s), formatCount(incident.outbursts, "outburst")),
    createLocationDefinition(incident),
    createDefinition("Also heard in", neighbours ? `Carriage ${neighbours}` : "No other"),
  ];
}

export const createShoutingTag = ({ shouting, interrupted: isInterrupted }) =>
  isInterrupted ? createTag("unknown", "Audio lost, outcome unknown") : createTag(...SHOUTING_TAGS.get(shouting));

// Returns the tags and the camera link of `incident`, which leads `group`. An entry that does not apply is falsy.
export function createIncidentTags(incident, group = [incident]) {
  const findByShouting = (shouting) => group.find((member) => member.shouting === shouting);
  const health = state.carriages.get(getCarriageKey(incident))?.health;
  const isUnmonitored = FAULT_LABELS.has(health) && health !== "degraded" && incident.stage !== "closed";
  const { camera, microphone } = incident;
  return [
    createShoutingTag(findByShouting("going_on") ?? findByShouting("unknown") ?? incident),
    Boolean(incident.late) && createTag("late", isUndated(incident) ? "Arrived late, may be much older" : "Arrived late"),
    isUnmonitored && createHealthTag(health),
    !["", DEFAULT_MICROPHONE].includes(microphone) && createTag("", `Microphone ${microphone}`),
    camera && createLink(camera, "Camera ↗", { class: "camera", target: "_blank", rel: "noreferrer" }),
  ];
}
