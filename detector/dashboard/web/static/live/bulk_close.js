// A supervisor's dialog that gives one verdict on many incidents, as they were when it opened.

import { createNoteInput } from "../components.js";
import { createButton, createElement, createErrorText, createMutedText, getElement, setText } from "../dom.js";
import { formatCount, formatDuration, formatRecordTime, formatShortName } from "../formatters.js";
import { createRequestId, formatActionError, sendJson } from "../http_client.js";
import { createShoutingTag } from "../incident_details.js";
import { state } from "../state.js";
import { listOpenIncidents } from "./incident_groups.js";

const dialog = getElement("bulk-dialog");
const openButton = getElement("close-many");

// Only an incident that has ended, and that nobody is working on, is selected at first.
function createChoice(incident) {
  const checkbox = createElement("input", { type: "checkbox" });
  checkbox.checked = incident.shouting === "ended" && incident.stage === "new" && incident.is_waiting;
  const owner = incident.taken_by && `, taken by ${incident.taken_by}`;
  const label = createElement(
    "label",
    { class: "row" },
    checkbox,
    createElement("b", {}, formatShortName(incident)),
    createMutedText(`${formatRecordTime(incident)}, ${formatDuration(incident.duration_s)}${owner}`),
    createShoutingTag(incident),
  );
  return { incident, checkbox, element: createElement("li", {}, label) };
}

function showSkipped(skippedIds) {
  const text = `Changed meanwhile, and so not closed by you: incident ${skippedIds.join(", ")}.`;
  dialog.replaceChildren(createErrorText(text), createButton("Close", () => dialog.close()));
}

function openDialog() {
  const choices = listOpenIncidents().map(createChoice);
  const requestId = createRequestId();
  const [title, errorText, noteInput] = [createElement("h3"), createErrorText(), createNoteInput()];
  const selectAll = createElement("input", { type: "checkbox" });
  const listSelected = () => choices.filter(({ checkbox }) => checkbox.checked).map(({ incident }) => incident);
  const sendVerdict = async (verdict) => {
    const revisions = Object.fromEntries(listSelected().map(({ number, revision }) => [number, revision]));
    const body = { revisions, verdict, note: noteInput.value, request_id: `${requestId}-${verdict}` };
    try {
      const { skipped } = await sendJson("incidents/close", body);
      if (skipped.length) showSkipped(skipped);
      else dialog.close();
    } catch (error) {
      setText(errorText, formatActionError(error));
    }
  };
  const buttons = [createButton("Real", () => sendVerdict("real")), createButton("False alarm", () => sendVerdict("false"))];
  dialog.onchange = ({ target } = {}) => {
    if (target === selectAll) for (const { checkbox } of choices) checkbox.checked = selectAll.checked;
    const selectedCount = listSelected().length;
    selectAll.checked = selectedCount === choices.length;
    setText(title, `Close ${selectedCount} of ${formatCount(choices.length, "incident")}`);
    for (const button of buttons) button.disabled = !selectedCount;
  };
  dialog.onchange();
  dialog.replaceChildren(
    title,
    createElement("label", { class: "row" }, selectAll, "Select all"),
    createElement("ul", { class: "item-list" }, ...choices.map(({ element }) => element)),
    errorText,
    createElement("div", { class: "row" }, noteInput, ...buttons, createButton("Cancel", () => dialog.close())),
  );
  dialog.showModal();
}

export function renderBulkButton() {
  const isSupervisor = state.user?.role === "supervisor";
  openButton.hidden = !isSupervisor || listOpenIncidents().length < 2;
  if (!isSupervisor && dialog.open) dialog.close();
}

openButton.onclick = openDialog;
