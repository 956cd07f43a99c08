// The controls that take, annotate, silence, close and undo an incident, for its card and its page.

import { createNoteInput } from "./components.js";
import { createButton, createElement, setText, suppressClicks } from "./dom.js";
import { getDraft, hasDraftText, updateDraft } from "./drafts.js";
import { createRequestId, formatActionError, sendJson } from "./http_client.js";
import { formatStage, getLatestMessage, getMostUrgent, isOwnIncident } from "./incident_status.js";
import { openLogin } from "./session.js";
import { state } from "./state.js";

const ERROR_DURATION_MS = 15000;
const SILENCE_MINUTES = [5, 15, 60];
const PRECONDITIONS = {
  undo: (incident) => incident.can_undo,
  unshelve: (incident) => incident.shelved_until_s,
};

function getTakeLabel(group) {
  if (group[0].stage === "closed") return "Change";
  if (group.every(isOwnIncident)) return group.some((incident) => incident.is_waiting) ? "Seen" : "Taken";
  return group.some((incident) => incident.stage === "taken" && !isOwnIncident(incident)) ? "Take over" : "Take";
}

// Returns whether `incident` differs from `previous` by more than the growth of an alarm or the request `requestId`.
function isUnexpectedChange(previous, incident, requestId) {
  if (previous?.outbursts !== incident.outbursts) return true;
  const isOwnAction = incident.request_ids.at(-1) === requestId && previous.request_ids.at(-1) !== requestId;
  return previous.decided_revision !== incident.decided_revision && !isOwnAction;
}

// Every control keeps its position and size in every stage, so that an update cannot redirect a click.
export class IncidentControls {
  #group = []; // the incidents that an action applies to
  #seenGroup = []; // `group` as the operator has seen it: it lags behind during the click guard
  #isGuarded = false;
  #draftId;
  #lastRequestId = null;
  #unlockedRevision; // the decided_revision of a closed incident whose verdict is being changed
  #error = null;
  #isSending = false;
  #onSaved;

  constructor(onSaved = () => {}) {
    this.#onSaved = onSaved;
    this.stageText = createElement("strong", { class: "stage" });
    this.messageText = createElement("span", { class: "message", role: "status" });
    this.noteInput = createNoteInput({ enterkeyhint: "send" });
    this.undoButton = createButton("Undo", () => this.#sendAction("undo"));
    this.takeButton = createButton("Take", () => this.#takeOrUnlock(), { class: "take" });
    this.verdictButtons = Object.entries({ real: "Real", false: "False alarm" }).map(([verdict, label]) =>
      createButton(label, () => this.#sendAction("close", { verdict, note: this.noteInput.value })),
    );
    this.silenceButton = createButton("Silence", () => this.#chooseOrEndSilence(), { class: "small silence" });
    this.noteInput.oninput = () => updateDraft(this.#draftId, { text: this.noteInput.value });
    this.noteInput.onkeydown = (event) => {
      if (event.key === "Enter" && !event.isComposing) this.#addNote();
    };
    const noteButton = createButton("Add note", () => this.#addNote(), { class: "small" });
    this.messageRow = createElement("div", { class: "last-row" }, this.messageText, noteButton, this.silenceButton);
    this.element = createElement(
      "div",
      { class: "controls" },
      createElement("div", {}, this.stageText, this.undoButton, this.takeButton),
      createElement("div", {}, this.noteInput, ...this.verdictButtons),
      this.messageRow,
    );
  }

  get hasDraft() {
    return hasDraftText(this.#draftId);
  }

  // Shows `incident`. `group` holds it and the other incidents of the same sound, the loudest first.
  setIncident(incident, group = [incident]) {
    const previous = new Map(this.#group.map((member) => [member.number, member]));
    const isUnexpected = (member) => isUnexpectedChange(previous.get(member.number), member, this.#lastRequestId);
    this.#draftId ??= incident.number;
    this.#group = group;
    if (previous.size && (previous.size !== group.length || group.some(isUnexpected))) {
      this.#isGuarded = true;
      suppressClicks(this.element, () => {
        this.#isGuarded = false;
        this.#seenGroup = this.#group;
      });
    }
    if (!this.#isGuarded) this.#seenGroup = group;
    this.#render();
  }

  #render() {
    const group = this.#group;
    const incident = getMostUrgent(group);
    const isLocked = Boolean(incident.verdict) && this.#unlockedRevision !== incident.decided_revision;
    const takeLabel = getTakeLabel(group);
    const focused = document.activeElement;
    this.#renderDraft();
    this.#renderMessage();
    setText(this.stageText, formatStage(incident));
    setText(this.takeButton, takeLabel);
    setText(this.verdictButtons.at(-1), incident.severity === "notice" ? "False alert" : "False alarm");
    setText(this.silenceButton, incident.shelved_until_s ? "End silence" : "Silence");
    this.stageText.title = this.stageText.textContent;
    this.element.dataset.stage = incident.stage;
    this.element.classList.toggle("waiting", incident.is_waiting);
    this.undoButton.disabled = !group.some(PRECONDITIONS.undo);
    this.takeButton.disabled = incident.stage === "closed" ? !isLocked : takeLabel === "Taken";
    this.silenceButton.disabled = incident.stage === "closed" && !incident.shelved_until_s;
    for (const button of this.verdictButtons) button.disabled = isLocked;
    // Focus goes to the container and not to another button, so that a repeated key press does nothing.
    if (focused?.disabled && this.element.contains(focused))
      this.element.closest("[tabindex]").focus({ preventScroll: true });
  }

  #renderDraft() {
    const { request } = getDraft(this.#draftId);
    if (request && this.#group.some((incident) => incident.request_ids.includes(request.id))) this.#confirm(request);
    const { text } = getDraft(this.#draftId);
    if (this.noteInput.value !== text) this.noteInput.value = text;
  }

  // An error gives way to any later note, and expires.
  #renderMessage() {
    const message = getLatestMessage(this.#group);
    if (this.#error && (message?.atS > this.#error.atS || performance.now() > this.#error.untilMs)) this.#error = null;
    setText(this.messageText, (this.#error ?? message)?.text ?? "");
    this.messageText.title = this.#error?.text ?? `${message?.text ?? ""}\n\n${this.#group[0].notes}`.trim();
    this.messageText.classList.toggle("error", Boolean(this.#error));
  }

  #takeOrUnlock() {
    if (this.#group[0].stage !== "closed") return this.#sendAction("take");
    this.#unlockedRevision = getMostUrgent(this.#seenGroup).decided_revision;
    this.noteInput.focus();
    return this.#render();
  }

  #addNote() {
    if (this.hasDraft) this.#sendAction("note", { text: this.noteInput.value });
    else this.noteInput.focus();
  }

  // Offers the durations in place of the last row. Cancel replaces Silence, so that a double click does nothing.
  #chooseOrEndSilence() {
    if (this.#group.some(PRECONDITIONS.unshelve)) return this.#sendAction("unshelve");
    const row = createElement("div", { class: "last-row" }, createElement("span", { class: "message" }, "Silence for"));
    const choose = (minutes) => {
      row.replaceWith(this.messageRow);
      this.element.closest("[tabindex]").focus({ preventScroll: true });
      if (minutes) this.#sendAction("shelve", { minutes });
    };
    for (const minutes of SILENCE_MINUTES)
      row.append(createButton(`${minutes} min`, () => choose(minutes), { class: "small" }));
    row.append(createButton("Cancel", () => choose(0), { class: "small silence" }));
    this.messageRow.replaceWith(row);
    return row.lastElementChild.focus({ preventScroll: true });
  }

  #confirm(request) {
    const { text } = getDraft(this.#draftId);
    updateDraft(this.#draftId, { request: null, text: text === request.text ? "" : text });
    this.#error = null;
  }

  // Returns the unconfirmed request if it is the same action, so that the server recognises the retry.
  #prepareRequest(action, fields) {
    const key = JSON.stringify([action, fields]);
    const pending = getDraft(this.#draftId).request;
    const request = pending?.key === key ? pending : { key, id: createRequestId(), text: fields.note ?? fields.text };
    updateDraft(this.#draftId, { request });
    this.#lastRequestId = request.id;
    return request;
  }

  async #sendAction(action, fields = {}) {
    const [first, ...others] = this.#seenGroup.filter(PRECONDITIONS[action] ?? Boolean);
    if (this.#isSending || !first) return;
    this.#isSending = true;
    const request = this.#prepareRequest(action, fields);
    const scope =
      action === "note"
        ? { related: others.map(({ number }) => number) }
        : { revision: first.revision, related: Object.fromEntries(others.map((item) => [item.number, item.revision])) };
    try {
      const saved = await sendJson(`incidents/${first.number}/${action}`, { ...fields, ...scope, request_id: request.id });
      const revision = Math.max(first.revision, action === "note" ? 0 : saved.decided_revision);
      this.#seenGroup = this.#seenGroup.map((item) => (item === first ? { ...first, revision } : item));
      this.#confirm(request);
      this.#onSaved();
    } catch (error) {
      this.#handleError(error, request);
    }
    this.#isSending = false;
    this.#render();
  }

  #handleError(error, request) {
    if (getDraft(this.#draftId).request?.id !== request.id) return; // a live update has confirmed it
    if (!error.isUnanswered) updateDraft(this.#draftId, { request: null });
    const atS = Math.max(state.now_s, getLatestMessage(this.#group)?.atS ?? 0);
    this.#error = { text: formatActionError(error), atS, untilMs: performance.now() + ERROR_DURATION_MS };
    if (error.isLoginRequired) openLogin();
  }
}
