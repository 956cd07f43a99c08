// The searchable history of incidents and events.

import { createNoteInput, createRecordTags } from "../components.js";
import {
  createButton,
  createCell,
  createElement,
  createErrorText,
  createLink,
  createNumberCell,
  createRow,
  createWrappingCell,
  debounce,
  getElement,
  setText,
} from "../dom.js";
import {
  foldText,
  formatCarriageName,
  formatCount,
  formatDateTime,
  formatDuration,
  formatPercent,
  formatPeriod,
  formatRecordTime,
  formatVerdict,
  getIncidentId,
  getPhaseLabels,
  getTimeZone,
  joinNonEmpty,
} from "../formatters.js";
import { createLoader, createRequestId, fetchJson, formatActionError, sendJson } from "../http_client.js";
import { getDayStartS } from "../local_time.js";
import { fillForm, getCarriageUrl, getIncidentUrl, readFormQuery, saveQuery } from "../router.js";
import { state } from "../state.js";
import { checkTimeInputs } from "./time_input.js";

const PAGE_SIZE = 100;
const MAX_NOTE_COUNT = 3;
const STAGE_LABELS = { new: "Open", taken: "Taken", closed: "Verdict withdrawn" }; // of a record without a verdict
const INCIDENT_NOUNS = new Map([
  ["incident", "incident"],
  ["alarm_incident", "alarm incident"],
]);
const form = getElement("search");

let rendered = { queryJson: "", records: [] };

// Asks for a verdict on `event`. An event that raised no alarm gets its incident only with that verdict.
function openVerdictDialog(event) {
  const dialog = getElement("verdict-dialog");
  const noteInput = createNoteInput();
  const errorText = createErrorText();
  let request = {};
  const sendVerdict = async (verdict) => {
    const note = noteInput.value;
    const isRetry = request.verdict === verdict && request.note === note;
    if (!isRetry) request = { verdict, note, request_id: createRequestId() };
    try {
      await sendJson(`events/${event.number}/close`, request);
      dialog.close();
      runSearch();
    } catch (error) {
      setText(errorText, formatActionError(error));
    }
  };
  const realButton = createButton("Real", () => sendVerdict("real"));
  const falseButton = createButton("False alert", () => sendVerdict("false"));
  dialog.replaceChildren(
    createElement("h3", {}, `${formatCarriageName(event)}, ${formatRecordTime(event)}`),
    createElement("div", { class: "row" }, noteInput, realButton, falseButton),
    errorText,
    createButton("Cancel", () => dialog.close()),
  );
  dialog.showModal();
}

function createStageCell({ stage, verdict, operator, taken_by: takenBy }) {
  const name = verdict ? operator : stage === "taken" && takenBy;
  const label = verdict ? formatVerdict(verdict) : STAGE_LABELS[stage];
  return createElement("td", { class: "verdict" }, label, name && createElement("small", {}, ` by ${name}`));
}

// Shows the latest notes of `record`, or the latest that contain `searchText` if any does.
function createNoteCell(record, searchText = "") {
  const notes = [...(record.notes?.split("\n") ?? []), record.note].filter(Boolean);
  const matches = notes.filter((note) => foldText(note).includes(foldText(searchText)));
  const shown = (matches.length ? matches : notes).slice(-MAX_NOTE_COUNT);
  const caption = notes.length > shown.length && createElement("small", {}, `${notes.length - shown.length} more`);
  return createWrappingCell(...shown.map((note) => createElement("div", {}, note)), caption);
}

function createRecordRow(record, query) {
  const incidentId = getIncidentId(record);
  const action = incidentId
    ? createLink(getIncidentUrl(incidentId), `Incident ${incidentId}`)
    : createButton("Judge", () => openVerdictDialog(record));
  return createRow(
    createCell(action),
    createElement("td", { class: "time" }, formatRecordTime(record, formatDateTime)),
    createCell(record.train),
    createCell(createLink(getCarriageUrl(record, { around_s: Math.round(record.at_s) }), record.carriage)),
    createCell(...createRecordTags(record)),
    createNumberCell(formatDuration(record.duration_s)),
    createNumberCell(formatPercent(record.confidence)),
    createCell(getPhaseLabels(record.environment)[1]),
    createStageCell(record),
    createNoteCell(record, query.text),
  );
}

function formatResultCaption(query, count, hasMore) {
  const countText = formatCount(count, INCIDENT_NOUNS.get(query.kind) ?? "event");
  const period = formatPeriod(query);
  const verb = period && query.kind === "alarm_incident" && "that began";
  const caption = joinNonEmpty([hasMore && "The latest", countText, verb, period], " ");
  return `${caption}.${hasMore ? " The export also has the older ones." : ""}`;
}

function renderRecords({ query, records, hasMore }) {
  rendered = { queryJson: JSON.stringify(query), records };
  getElement("events").replaceChildren(...records.map((record) => createRecordRow(record, query)));
  getElement("older-events").hidden = !hasMore;
  getElement("export").inert = false;
  getElement("history-state").className = "muted";
  setText(getElement("history-state"), formatResultCaption(query, records.length, hasMore));
}

const loadRecords = createLoader(renderRecords, (error) => {
  renderRecords({ query: {}, records: [], hasMore: false });
  getElement("export").inert = true;
  getElement("history-state").className = "error";
  setText(getElement("history-state"), `Cannot search: ${error.message}.`);
});

// Appends at least one page to `records`, and further pages until there are `minCount` records or no more exist.
async function fetchRecords(query, records, minCount) {
  for (;;) {
    const cursor = records.length ? { before_s: records.at(-1).at_s, before: records.at(-1).number } : {};
    const page = await fetchJson(INCIDENT_NOUNS.has(query.kind) ? "incidents" : "events", { ...query, ...cursor });
    records = [...records, ...page];
    if (page.length < PAGE_SIZE || records.length >= minCount)
      return { query, records, hasMore: page.length === PAGE_SIZE };
  }
}

function updateUrls() {
  const query = readFormQuery(form);
  saveQuery({ kind: "", ...query });
  getElement("export").href = `api/events.csv?${new URLSearchParams({ ...query, zone: getTimeZone() })}`;
}

// A repeated search fetches as many records as were rendered, so that the scroll position survives.
function runSearch() {
  const query = readFormQuery(form);
  const minCount = JSON.stringify(query) === rendered.queryJson ? rendered.records.length : 1;
  loadRecords(() => {
    checkTimeInputs(form);
    return fetchRecords(query, [], minCount);
  });
}

const scheduleSearch = debounce(runSearch);

export function openHistory(query) {
  fillForm(form, query);
  updateUrls();
  runSearch();
}

form.onsubmit = (event) => event.preventDefault();
form.oninput = () => {
  updateUrls();
  scheduleSearch();
};
getElement("older-events").onclick = () =>
  loadRecords(() => fetchRecords(JSON.parse(rendered.queryJson), rendered.records, 1));
getElement("today").onclick = () => {
  form.elements.from_s.value = getDayStartS(state.now_s);
  form.elements.to_s.value = "";
  form.oninput();
};
