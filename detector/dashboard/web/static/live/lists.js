// The lists below the cards: lost alerts, faults, quiet carriages and recent events.

import {
  createCarriageLink,
  createHealthSummary,
  createHealthTag,
  createQuietTag,
  createRecordItem,
  createTag,
} from "../components.js";
import { createElement, createLink, createMutedText, getElement, patchKeyedChildren, setText } from "../dom.js";
import { formatCount, formatTime, getCarriageKey } from "../formatters.js";
import { sendJson } from "../http_client.js";
import { getCarriageUrl } from "../router.js";
import { openLogin } from "../session.js";
import { state } from "../state.js";

const MAX_VISIBLE_FAULT_COUNT = 8;

const createItem = (key, atS, ...children) =>
  createElement("li", { "data-key": key }, atS && createElement("time", {}, formatTime(atS)), ...children);

const createFaultItem = (box) =>
  createItem(getCarriageKey(box), box.since_s || null, createCarriageLink(box), ...createHealthSummary(box));

function createTrainItem({ train, boxes, sinceS, isMissing }) {
  const link = createLink(getCarriageUrl(boxes[0]), train);
  const tag = isMissing ? createHealthTag("missing") : createTag("silent", "Out of contact");
  const description = isMissing ? "none of its boxes has reported" : "the whole train: a tunnel, or switched off";
  return createItem(train, sinceS || null, link, tag, createMutedText(description));
}

function createQuietItem(box) {
  const description = createMutedText(`raises no alarms until ${formatTime(box.quiet_until_s)}`);
  return createItem(getCarriageKey(box), null, createCarriageLink(box), createQuietTag(), description);
}

function createLossItem({ name, count, at_s: atS }) {
  const [train, carriage] = name.split("/");
  const description = createMutedText(`${formatCount(count, "alert")} cannot be recovered`);
  const seenButton = createElement("button", { class: "small", "data-name": name, "data-count": count }, "Seen");
  return createItem(name, atS, createCarriageLink({ train, carriage }), description, seenButton);
}

function renderSection(listId, items) {
  patchKeyedChildren(getElement(listId), items);
  getElement(`${listId}-section`).hidden = !getElement(listId).children.length;
}

// Renders the first faults, and the others only while their disclosure is open.
function renderFaults(faults) {
  const createItems = (entries) => entries.map((entry) => (entry.boxes ? createTrainItem : createFaultItem)(entry));
  const extraFaults = faults.slice(MAX_VISIBLE_FAULT_COUNT);
  const disclosure = getElement("all-faults");
  renderSection("faults", createItems(faults.slice(0, MAX_VISIBLE_FAULT_COUNT)));
  patchKeyedChildren(getElement("extra-faults"), createItems(disclosure.open ? extraFaults : []));
  setText(disclosure.firstElementChild, `${extraFaults.length} more`);
  disclosure.hidden = !extraFaults.length;
}

export function renderLists({ faultyBoxes, flaggedTrains, quietBoxes }) {
  renderFaults([...faultyBoxes, ...flaggedTrains]);
  renderSection("losses", state.losses.map(createLossItem));
  renderSection("quiet", quietBoxes.map(createQuietItem));
  patchKeyedChildren(getElement("notices"), state.recent.map(createRecordItem));
}

getElement("losses").onclick = async ({ target }) => {
  if (!target.dataset.name) return;
  try {
    await sendJson("losses/dismiss", { name: target.dataset.name, count: Number(target.dataset.count) });
    target.closest("li").remove();
    setText(getElement("losses-error"), "");
  } catch (error) {
    setText(getElement("losses-error"), `Not saved: ${error.message}.`);
    if (error.isLoginRequired) openLogin();
  }
};
