// The shift summary, and the ranking of carriages by false alarms.

import {
  createCell,
  createDefinition,
  createElement,
  createLink,
  createNumberCell,
  createRow,
  getElement,
  setText,
} from "../dom.js";
import {
  HOUR_S,
  MINUTE_S,
  formatCarriageName,
  formatCount,
  formatDuration,
  formatPeriod,
  getCarriageKey,
} from "../formatters.js";
import { createLoader, fetchJson } from "../http_client.js";
import { fillForm, getViewUrl, readFormQuery, saveQuery } from "../router.js";
import { state } from "../state.js";
import { checkTimeInputs } from "./time_input.js";

const DEFAULT_SHIFT_S = 8 * HOUR_S;
const MAX_RANKED_CARRIAGES = 25;
const shiftForm = getElement("shift-period");

const formatOptionalDuration = (durationS) => (durationS === null ? "–" : formatDuration(durationS));

const createOperatorRow = ({ name, real: realCount, false: falseCount }) =>
  createRow(createCell(name || "Not named"), createNumberCell(realCount), createNumberCell(falseCount));

function renderShift({ period, summary }) {
  const rate = summary.false_alarms_per_carriage_hour;
  const rateText = rate === null ? "–" : String(Number(rate.toPrecision(2)));
  const medianTime = formatOptionalDuration(summary.median_time_to_take_s);
  const rateCaption = `${summary.rated_false_count} in ${summary.carriage_hours.toFixed(1)} h of listening`;
  getElement("shift-details").replaceChildren(
    createDefinition("Incidents", String(summary.incidents), `${summary.open} still open`),
    createDefinition("Real", String(summary.real)),
    createDefinition("False", String(summary.false)),
    createDefinition("Time to take, median", medianTime, `${summary.never_taken} never taken`),
    createDefinition("Time to take, longest", formatOptionalDuration(summary.longest_time_to_take_s)),
    createDefinition("False alarms per carriage-hour", rateText, rateCaption),
  );
  getElement("shift-operators").replaceChildren(...summary.operators.map(createOperatorRow));
  getElement("shift-incidents").href = getViewUrl("history", { kind: "alarm_incident", ...period });
  getElement("shift-incidents").inert = false;
  getElement("shift-state").className = "muted";
  setText(getElement("shift-state"), `Alarm incidents that began ${formatPeriod(period)}.`);
}

const loadShift = createLoader(renderShift, (error) => {
  for (const id of ["shift-details", "shift-operators"]) getElement(id).replaceChildren();
  getElement("shift-incidents").inert = true;
  getElement("shift-state").className = "error";
  setText(getElement("shift-state"), `Cannot count: ${error.message}.`);
});

// Returns the period in the form. By default it ends with the next minute, since a box's clock may be slightly ahead.
function getShiftPeriod() {
  const query = readFormQuery(shiftForm);
  const toS = Number(query.to_s ?? Math.ceil(state.now_s / MINUTE_S + 1) * MINUTE_S);
  return { from_s: Number(query.from_s ?? toS - DEFAULT_SHIFT_S), to_s: toS };
}

const requestShift = () =>
  loadShift(async () => {
    checkTimeInputs(shiftForm);
    const period = getShiftPeriod();
    return { period, summary: await fetchJson("shift", period) };
  });

export function openShift(query) {
  fillForm(shiftForm, query);
  if (!query.from_s) shiftForm.elements.from_s.value = getShiftPeriod().from_s;
  requestShift();
}

function createRankingRow(box, maxCount, fromS) {
  const { train, carriage } = box;
  const query = { train, carriage, kind: "alarm_incident", verdict: "false", from_s: fromS };
  const historyUrl = getViewUrl("history", query);
  const suggestionUrl = getViewUrl("fleet", { find: getCarriageKey(box), suggest: getCarriageKey(box) });
  const bar = createElement("progress", { value: box.false_alarms, max: maxCount, "aria-hidden": true });
  return createRow(
    createCell(createLink(historyUrl, formatCarriageName(box))),
    createNumberCell(box.false_alarms),
    createElement("td", { class: "bar" }, bar),
    createNumberCell(box.real_alarms),
    createNumberCell(box.alarms),
    createCell(state.user?.role === "supervisor" && createLink(suggestionUrl, "Suggest a setting")),
  );
}

function renderRanking({ from_s: fromS, carriages: boxes }) {
  const prefix = boxes.length === MAX_RANKED_CARRIAGES ? "The first " : "";
  const caption = `${prefix}${formatCount(boxes.length, "carriage")}, by incidents.`;
  getElement("ranking").replaceChildren(...boxes.map((box) => createRankingRow(box, boxes[0].false_alarms, fromS)));
  setText(getElement("noisiest-state"), boxes.length ? caption : "No incident was judged false in this period.");
}

const loadRanking = createLoader(renderRanking, (error) => {
  getElement("ranking").replaceChildren();
  setText(getElement("noisiest-state"), `Cannot count: ${error.message}.`);
});

export function openRanking({ days = "7" }) {
  getElement("days").value = days;
  saveQuery({ days });
  loadRanking(() => fetchJson("noisiest", { days }));
}

shiftForm.onsubmit = (event) => event.preventDefault();
shiftForm.oninput = () => {
  saveQuery(readFormQuery(shiftForm));
  requestShift();
};
getElement("days").onchange = () => openRanking({ days: getElement("days").value });
