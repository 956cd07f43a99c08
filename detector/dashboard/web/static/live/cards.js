// One card for each group of live incidents. A card that is hovered, focused or holds a draft note is not moved or removed.

import {
  createElement,
  createLink,
  getElement,
  getPinnedChildren,
  patchChildren,
  reconcileChildren,
  setText,
  suppressClicks,
} from "../dom.js";
import { hasDraftText } from "../drafts.js";
import { formatCount } from "../formatters.js";
import { fetchJson } from "../http_client.js";
import { IncidentControls } from "../incident_controls.js";
import { createIncidentDetails, createIncidentTags } from "../incident_details.js";
import { getMostUrgent, isOwnIncident } from "../incident_status.js";
import { getIncidentUrl } from "../router.js";
import { state } from "../state.js";
import { renderBulkButton } from "./bulk_close.js";
import { countUnlistedIncidents } from "./incident_groups.js";

const REFETCH_INTERVAL_MS = 2000;
const container = getElement("alarms");
const cardByIncidentId = new Map(); // a group's card is stored under one of its incidents

// Links each incident of `group`. Only the first shows the train's name; screen readers get it for each.
function createTitle(group) {
  return group.map(({ number, train, carriage }, index) => {
    const parts = [`Train ${train} · `, `carriage ${carriage}`];
    const link = createLink(getIncidentUrl(number), "", { title: `Incident ${number}` });
    if (index) link.append(createElement("span", { class: "visually-hidden" }, `${parts[0]}carriage `), carriage);
    else link.append(...parts.map((part) => createElement("span", {}, part)));
    return createElement("span", {}, index > 0 && (index === group.length - 1 ? " and " : ", "), link);
  });
}

class Card {
  #renderKey = "";
  #fetchedAtMs = 0;
  #memberCount = 0;

  constructor(incidentId) {
    this.incidentId = incidentId;
    this.controls = new IncidentControls();
    this.title = createElement("h3");
    this.tags = createElement("div", { class: "tags" });
    this.details = createElement("dl", { class: "details" });
    const children = [this.title, this.tags, this.details, this.controls.element];
    this.element = createElement("article", { class: "card", tabindex: -1 }, ...children);
  }

  setGroup(group) {
    const urgent = getMostUrgent(group);
    this.controls.setIncident(group.find(({ number }) => number === this.incidentId) ?? group[0], group);
    this.isOwn = group.some(isOwnIncident);
    this.element.dataset.stage = urgent.stage;
    this.element.classList.toggle("waiting", urgent.is_waiting);
    this.element.classList.toggle("escalated", urgent.is_escalated);
    if (this.#memberCount && this.#memberCount !== group.length) suppressClicks(container); // the title may wrap
    this.#memberCount = group.length;
    const renderKey = `${group.map(({ number, revision }) => [number, revision])} ${Math.round(state.now_s)}`;
    if (renderKey === this.#renderKey) return;
    this.#renderKey = renderKey;
    patchChildren(this.title, createTitle(group));
    patchChildren(this.tags, createIncidentTags(group[0], group));
    patchChildren(this.details, createIncidentDetails(group[0]));
  }

  // Updates a pinned card whose incident has joined another card, or has left the live updates.
  updateAlone() {
    const incident = state.incidents.get(this.incidentId);
    if (incident) return this.setGroup([incident]);
    if (performance.now() - this.#fetchedAtMs < REFETCH_INTERVAL_MS) return undefined;
    this.#fetchedAtMs = performance.now();
    return fetchJson(`incidents/${this.incidentId}`).then(
      (fetched) => state.incidents.has(this.incidentId) || this.setGroup([fetched]),
      () => {},
    );
  }
}

// Returns the updated card of `group`. It prefers a member with a draft, and then one that already has a card.
function renderGroup(group) {
  const incidentIds = group.map(({ number }) => number).sort((a, b) => a - b);
  const incidentId = incidentIds.find(hasDraftText) ?? incidentIds.find((id) => cardByIncidentId.has(id)) ?? incidentIds[0];
  if (!cardByIncidentId.has(incidentId)) cardByIncidentId.set(incidentId, new Card(incidentId));
  cardByIncidentId.get(incidentId).setGroup(group);
  return cardByIncidentId.get(incidentId);
}

// Orders the cards: pinned ones, then `cards`, then those with a draft. A card that moves gets the click guard.
function reorderCards(cards) {
  const previous = [...container.children];
  const drafts = [...cardByIncidentId.values()].filter((card) => card.controls.hasDraft);
  const unpinned = [...cards, ...drafts].map((card) => card.element);
  const ordered = state.isLoginRequired ? [] : [...new Set([...getPinnedChildren(container), ...unpinned])];
  const moved = ordered.filter((element, index) => previous.length && previous[index] !== element);
  for (const element of moved) suppressClicks(element);
  reconcileChildren(container, ordered);
  if (ordered.length !== previous.length) suppressClicks(getElement(previous.length ? "below-alarms" : "alert-column"));
  // The view follows a card that the user has just taken to the top.
  const active = cards.find(({ isOwn, element }) => isOwn && element.contains(document.activeElement))?.element;
  if (ordered.indexOf(active) < previous.indexOf(active)) active.scrollIntoView({ block: "nearest" });
}

export function renderCards(groups) {
  const cards = groups.map(renderGroup);
  const hadFocus = container.contains(document.activeElement);
  reorderCards(cards);
  // Focus goes to the card and not to its button, so that a repeated key press cannot close the next alarm.
  if (hadFocus && document.activeElement === document.body) container.firstElementChild?.focus({ preventScroll: true });
  for (const card of new Set(cardByIncidentId.values()).difference(new Set(cards))) {
    if (card.element.isConnected) card.updateAlone();
    else if (!state.isLoginRequired) cardByIncidentId.delete(card.incidentId);
  }
  getElement("alarms-section").hidden = !container.children.length;
  const unlistedCount = countUnlistedIncidents();
  const note = unlistedCount ? `${formatCount(unlistedCount, "more incident")} will follow as these are closed.` : "";
  setText(getElement("more-alarms"), note);
  renderBulkButton();
}
