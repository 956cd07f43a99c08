// The view of one carriage, with a timeline that pans and zooms over the whole retained history.

import { createHealthSummary, createHealthTag, createRecordItem } from "../components.js";
import { createElement, createMutedText, getElement, patchChildren, patchKeyedChildren, setText } from "../dom.js";
import {
  DAY_S,
  MINUTE_S,
  capitalize,
  formatCarriageName,
  formatDuration,
  formatPeriod,
  formatTime,
  getCarriageKey,
  getHealthLabels,
  joinNonEmpty,
} from "../formatters.js";
import { createLoader, fetchJson } from "../http_client.js";
import { getDayStartS } from "../local_time.js";
import { getCurrentQuery, getViewUrl, saveQuery } from "../router.js";
import { state } from "../state.js";
import "./time_input.js";
import { getPlotWidthPx, renderTimeline } from "./timeline.js";

const DEFAULT_SPAN_S = 15 * MINUTE_S;
const MIN_SPAN_S = MINUTE_S;
const MAX_SPAN_S = 3660 * DAY_S;
const ZOOM_FACTOR = 3;
const MAX_LIST_LENGTH = 50;
const MIN_DRAG_PX = 5;
const svg = getElement("timeline");
const timeInput = getElement("timeline-time");

// Returns the window in `query`. It is centred on `anchorS` as far as it can be without passing the present.
// Without `around_s` or `to_s`, the anchor is Infinity, and the window follows the present.
function getTimeWindow(query) {
  const spanS = Math.min(Math.max(Number(query.span_s) || DEFAULT_SPAN_S, MIN_SPAN_S), MAX_SPAN_S);
  const anchorS = Number(query.around_s) || Number(query.to_s) - spanS / 2 || Infinity;
  return { spanS, anchorS, toS: Math.max(Math.min(anchorS + spanS / 2, state.now_s + 1), spanS) };
}

function createOutageItem({ from_s: fromS, to_s: toS, health, cause }) {
  const time = createElement("time", {}, formatTime(fromS));
  const description = `${formatDuration(Math.round(toS - fromS))}: ${cause || getHealthLabels(health)[2]}`;
  return createElement("li", {}, time, createHealthTag(health), createMutedText(description));
}

const renderTimeError = () =>
  setText(getElement("timeline-error"), timeInput.errorMessage && `${timeInput.errorMessage}.`);

function renderCarriage(timeline) {
  if (!svg.clientWidth) return; // another view was opened during the request
  renderTimeline(svg, timeline, state.now_s);
  const outages = timeline.periods.filter((period) => period.health !== "online").reverse();
  patchChildren(getElement("carriage-outages"), outages.slice(0, MAX_LIST_LENGTH).map(createOutageItem));
  patchKeyedChildren(getElement("carriage-events"), timeline.events.slice(0, MAX_LIST_LENGTH).map(createRecordItem));
  const isTruncated = timeline.is_truncated || Math.max(outages.length, timeline.events.length) > MAX_LIST_LENGTH;
  const notes = [
    `${capitalize(formatPeriod(timeline))}.`,
    timeline.from_s < state.now_s - DAY_S && "Levels and phases are kept for one day.",
    isTruncated && "Only the latest are listed; zoom in to see the rest.",
  ];
  setText(getElement("timeline-state"), joinNonEmpty(notes, " "));
}

const loadTimeline = createLoader(renderCarriage, (error) => {
  for (const id of ["timeline", "carriage-outages", "carriage-events"]) getElement(id).replaceChildren();
  setText(getElement("timeline-state"), `Cannot load the timeline: ${error.message}.`);
});

export function openCarriage(query) {
  const carriageId = { train: query.train ?? "", carriage: query.carriage ?? "" };
  const box = state.carriages.get(getCarriageKey(carriageId));
  const { spanS, anchorS, toS } = getTimeWindow(query);
  setText(getElement("carriage-title"), formatCarriageName(carriageId));
  getElement("carriage-history").href = getViewUrl("history", { kind: "", ...carriageId });
  getElement("carriage-box").href = getViewUrl("fleet", { find: getCarriageKey(carriageId) });
  getElement("carriage-box").hidden = state.user?.role !== "supervisor";
  patchChildren(getElement("carriage-state"), box ? createHealthSummary(box) : []);
  if (!timeInput.contains(document.activeElement)) timeInput.value = Math.min(anchorS, state.now_s);
  renderTimeError();
  return loadTimeline(() => fetchJson("timeline", { ...carriageId, from_s: toS - spanS, to_s: toS }));
}

export const refreshCarriage = (query) => getTimeWindow(query).toS > state.now_s - MINUTE_S && openCarriage(query);

function setTimeWindow(spanS, anchorS) {
  const { train, carriage } = getCurrentQuery();
  const anchor = Number.isFinite(anchorS) && { around_s: Math.round(anchorS) };
  const query = { train, carriage, span_s: Math.round(spanS), ...anchor };
  saveQuery(query);
  openCarriage(query);
}

function panWindow(spanFraction) {
  const { spanS, toS } = getTimeWindow(getCurrentQuery());
  const newToS = toS + spanFraction * spanS;
  setTimeWindow(spanS, newToS < state.now_s ? newToS - spanS / 2 : Infinity);
}

function zoomWindow(factor) {
  const { spanS, anchorS } = getTimeWindow(getCurrentQuery());
  setTimeWindow(getTimeWindow({ span_s: spanS * factor }).spanS, anchorS);
}

// Centres the window on the entered time, or shows the whole day if only a date is entered.
function showEnteredTime() {
  renderTimeError();
  if (!timeInput.value) return;
  const enteredS = Number(timeInput.value);
  const dayEndS = getDayStartS(enteredS, 1);
  if (timeInput.hasTime) setTimeWindow(getTimeWindow(getCurrentQuery()).spanS, enteredS);
  else setTimeWindow(dayEndS - enteredS, (enteredS + dayEndS) / 2);
}

const KEY_BINDINGS = {
  ArrowLeft: () => panWindow(-0.5),
  ArrowRight: () => panWindow(0.5),
  "+": () => zoomWindow(1 / ZOOM_FACTOR),
  "-": () => zoomWindow(ZOOM_FACTOR),
  End: () => panWindow(Infinity),
};
let dragStartX = null;

getElement("timeline-controls").onclick = ({ target }) => KEY_BINDINGS[target.dataset.key]?.();
svg.onkeydown = (event) => {
  if (!Object.hasOwn(KEY_BINDINGS, event.key) || event.ctrlKey || event.altKey || event.metaKey) return;
  event.preventDefault();
  KEY_BINDINGS[event.key]();
};
svg.onpointerdown = (event) => {
  dragStartX = event.clientX;
};
svg.onpointerup = (event) => {
  const distancePx = (dragStartX ?? event.clientX) - event.clientX;
  dragStartX = null;
  if (Math.abs(distancePx) > MIN_DRAG_PX) panWindow(distancePx / getPlotWidthPx(svg));
};
timeInput.oninput = showEnteredTime;
