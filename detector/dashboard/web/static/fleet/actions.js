// The dialogs in which a supervisor enters and confirms an action on the selected boxes.

import {
  createButton,
  createCell,
  createElement,
  createErrorText,
  createLink,
  createMutedText,
  createNumberCell,
  createRow,
  createWrappingCell,
  getElement,
  setText,
} from "../dom.js";
import { formatCount, formatDateTime } from "../formatters.js";
import { fetchJson, sendJson } from "../http_client.js";
import { getIncidentUrl } from "../router.js";

const MAX_LISTED_NAME_COUNT = 8;
const DETECTION_SETTINGS = [
  "threshold",
  "alarm_threshold",
  "release",
  "vote_s",
  "hold_s",
  "alarm_evidence_s",
  "level_floor_dbfs",
];
const CONFIRMATIONS = {
  self_test: [
    "Self-test",
    "Each box sends a test alert through its model, and plays a short chirp if it has a loudspeaker.",
  ],
  retire: [
    "Retire",
    "They are no longer expected or shown. Their history stays, and an alarm from one is still shown.",
  ],
  replace: [
    "Replace the box",
    "Each carriage is missing until another box reports for it, unless one just has. That box gets the same settings.",
  ],
  restore: ["Restore", "They are expected again, with the boxes that they had."],
};
const EVIDENCE_WARNING =
  "alarm_evidence_s switches the learnt alarm off: the length of the shouting then decides, and not the danger score. " +
  "Setting alarm_threshold switches it on again.";
const HASH_PREFIX_LENGTH = 12;
const dialog = getElement("fleet-dialog");

const createParagraph = (text) => createElement("p", {}, text);

function createTable(headings, rows) {
  const head = createElement("thead", {}, createRow(...headings.map((heading) => createElement("th", {}, heading))));
  const table = createElement("table", {}, head, createElement("tbody", {}, ...rows));
  return createElement("div", { class: "scrollable" }, table);
}

function formatBoxNames(boxes) {
  const names = boxes.slice(0, MAX_LISTED_NAME_COUNT).map((box) => box.name);
  return names.join(", ") + (boxes.length > names.length ? ` and ${boxes.length - names.length} more` : "");
}

// Opens a modal form. `submit` receives its values; if that throws, the dialog stays open with its input.
function openDialog(title, content, submitLabel, submit, onSaved) {
  const errorText = createErrorText();
  const submitButton = createElement("button", { class: "primary" }, submitLabel);
  const closeButton = createButton(submit ? "Cancel" : "Close", () => dialog.close());
  const buttons = createElement("div", { class: "row" }, submit && submitButton, closeButton);
  const form = createElement("form", {}, createElement("h3", {}, title), ...content, errorText, buttons);
  form.onsubmit = async (event) => {
    event.preventDefault();
    submitButton.disabled = true;
    try {
      await submit(Object.fromEntries(new FormData(form)));
      dialog.close();
      onSaved();
    } catch (error) {
      setText(errorText, `Not done: ${error.message}.`);
    }
    submitButton.disabled = false;
  };
  dialog.replaceChildren(form);
  if (!dialog.open) dialog.showModal();
}

function createField(label, inputAttributes, ...extras) {
  const input = createElement("input", inputAttributes);
  const labelled = createElement("label", {}, createElement("span", {}, label), input);
  return createElement("div", { class: "setting" }, labelled, ...extras);
}

// Creates the input for the setting `name`, and a checkbox that resets it to the value in the box's own file.
function createSettingField(name, currentValues, attributes) {
  const placeholder = new Set(currentValues).size === 1 ? `now ${currentValues[0] || "not set"}` : "now various";
  const checkbox = createElement("input", { type: "checkbox", name: `reset ${name}` });
  const resetOption = createElement("label", { class: "muted" }, checkbox, " as in its own file");
  return createField(name, { name, placeholder, autocomplete: "off", ...attributes }, resetOption);
}

// Lists the models that all `boxes` have. A name that stands for several files is listed once for each, as NAME@HASH.
function listModelChoices(boxes) {
  const getNames = (box) => new Set([...box.installed_models, ...Object.keys(box.model_hashes), box.model_name]);
  const commonNames = boxes.map(getNames).reduce((common, names) => common.intersection(names));
  return [...commonNames].filter(Boolean).flatMap((name) => {
    const hashes = new Set(boxes.map((box) => box.model_hashes[name]?.slice(0, HASH_PREFIX_LENGTH)).filter(Boolean));
    return hashes.size > 1 ? [...hashes].map((hash) => `${name}@${hash}`) : name;
  });
}

function createChangeFields(boxes) {
  const modelOptions = listModelChoices(boxes).map((value) => createElement("option", { value }));
  const currentModels = boxes.map((box) => box.model_name);
  const getValues = (name) => boxes.map((box) => box.detection[name]);
  return [
    ...DETECTION_SETTINGS.flatMap((name) => [
      createSettingField(name, getValues(name), { inputmode: "decimal" }),
      name === "alarm_evidence_s" && createElement("p", { class: "muted evidence-warning" }, EVIDENCE_WARNING),
    ]),
    createField("for the microphone", { name: "microphone", placeholder: "all of them" }),
    createSettingField("model", currentModels, { list: "installed-models" }),
    createElement("datalist", { id: "installed-models" }, ...modelOptions),
  ];
}

function parseChangeForm(values) {
  const names = [...DETECTION_SETTINGS, "model"].filter((name) => values[name].trim() || values[`reset ${name}`]);
  const settings = Object.fromEntries(names.map((name) => [name, values[`reset ${name}`] ? null : values[name]]));
  return { settings, microphone: values.microphone };
}

// Returns those of `boxes` to which `action` applies.
export const filterTargets = (action, boxes) =>
  boxes.filter((box) => (action === "restore" ? box.is_withdrawn : box.health !== "retired"));

export function openActionDialog(action, boxes, onSaved) {
  const targets = boxes.map((box) => box.name);
  const createIntro = (text) => [createParagraph(formatBoxNames(boxes)), createMutedText(text, "p")];
  const countText = formatCount(boxes.length, "carriage");
  if (action === "suggest") {
    openSuggestionDialog(boxes[0].name, onSaved);
  } else if (action === "change") {
    const intro = createIntro(
      "What you leave empty stays as it is. A higher threshold misses more screams. " +
        "A value for all microphones replaces their own.",
    );
    const submit = (values) => sendJson("fleet/change", { targets, ...parseChangeForm(values) });
    openDialog(`Change ${countText}`, [...intro, ...createChangeFields(boxes)], "Send", submit, onSaved);
  } else if (action === "quiet") {
    const intro = createIntro("They go on listening, but raise no alarms. 0 hours ends the quiet.");
    const attributes = { name: "hours", type: "number", min: 0, max: 12, step: "any", value: 1, required: "" };
    const field = createElement("label", {}, "Hours ", createElement("input", attributes));
    const submit = (values) => sendJson("fleet/quiet", { targets, hours: Number(values.hours) });
    openDialog(`Quiet for ${countText}`, [...intro, field], "Send", submit, onSaved);
  } else {
    const [label, text] = CONFIRMATIONS[action];
    const submit = () => sendJson(`fleet/${action}`, { targets });
    openDialog(`${label}: ${countText}`, createIntro(text), label, submit, onSaved);
  }
}

const createDroppedIncidentRow = ({ number, at_s: atS, verdict, score, note }) =>
  createRow(
    createCell(createLink(getIncidentUrl(number), formatDateTime(atS), { target: "_blank" })),
    createCell(verdict === "real" ? createElement("b", { class: "error" }, "Real") : "False"),
    createNumberCell(score.toFixed(3)),
    createWrappingCell(note),
  );

function createSuggestionContent(suggestion) {
  const { setting, current, suggested } = suggestion;
  const preview = createElement("div");
  const renderPreview = (value) => {
    const rows = suggestion.incidents.filter(({ score }) => score < value).map(createDroppedIncidentRow);
    const heading = createElement("h4", {}, `What ${value} would have dropped`);
    preview.replaceChildren(heading, createTable(["Incident", "Verdict", "Score", "Note"], rows));
  };
  const optionRows = suggestion.options.map((option) => {
    const radio = createElement("input", { type: "radio", name: "value", value: option.value, required: "" });
    radio.checked = option.value === suggested;
    radio.onchange = () => renderPreview(option.value);
    return createRow(
      createCell(createElement("label", {}, radio, ` ${option.value}`)),
      createCell(`${option.false_dropped} of ${suggestion.false}`),
      createCell(`${option.real_dropped} of ${suggestion.real}`),
      createCell(`${option.fleet_real_dropped} of ${suggestion.fleet_real}`),
    );
  });
  if (suggested) renderPreview(suggested);
  const recommendation = `Raise ${setting} from ${current ?? "its present value"} to ${suggested}.`;
  return [
    createParagraph(suggested ? recommendation : suggestion.reason),
    optionRows.length > 0 && createTable([setting, "False dropped", "Real dropped", "Real in the fleet"], optionRows),
    preview,
    createMutedText("This goes by the highest score of each incident. Others may be dropped too, or come later.", "p"),
  ];
}

export async function openSuggestionDialog(carriageKey, onSaved) {
  const title = `A setting for ${carriageKey}`;
  try {
    const suggestion = await fetchJson("fleet/suggestion", { target: carriageKey });
    const submit = ({ value }) =>
      sendJson("fleet/change", { targets: [suggestion.name], settings: { [suggestion.setting]: value } });
    openDialog(title, createSuggestionContent(suggestion), "Send", suggestion.options.length > 0 && submit, onSaved);
  } catch (error) {
    openDialog(title, [createErrorText(`Cannot suggest: ${error.message}.`)]);
  }
}

export function openRevertDialog(entry, onSaved) {
  const note = createMutedText("Each carriage gets back what this change replaced. Its other settings stay.", "p");
  const checkbox = createElement("input", { type: "checkbox", name: "force" });
  const forceOption = createElement("label", {}, checkbox, " Force: also overwrite the values of later changes");
  const content = [createParagraph(entry.description), note, forceOption];
  const submit = ({ force }) => sendJson(`fleet/log/${entry.number}/go_back`, { force: Boolean(force) });
  openDialog(`Go back on change ${entry.number}`, content, "Go back", submit, onSaved);
}

export function openTargetsDialog(entry, rows) {
  const table = createTable(["Carriage", "State", "Reason"], rows);
  openDialog(`Change ${entry.number}`, [createParagraph(entry.description), table]);
}
