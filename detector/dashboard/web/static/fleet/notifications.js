// The notification targets, each with its state and a button that sends it a test.

import { createTag } from "../components.js";
import {
  createCell,
  createElement,
  createNumberCell,
  createWrappingCell,
  getElement,
  patchKeyedChildren,
  setText,
} from "../dom.js";
import { ApiError, createLoader, fetchJson, sendJson } from "../http_client.js";

const TEST_TIMEOUT_MS = 30000; // longer than the server waits for a target

const showResult = (text) => setText(getElement("notification-state"), text);

function createChannelRow({ name, target, kind, events, trains, problem, pending }) {
  return createElement(
    "tr",
    { "data-key": name },
    createCell(name, createElement("small", {}, kind === "webhook" ? "Webhook" : "Apprise")),
    createWrappingCell(events.join(", ").replaceAll("_", " ")),
    createWrappingCell(trains?.join(", ") ?? "All"),
    createWrappingCell(problem ? createTag("deaf", "Failing") : "No failure", problem && ` ${problem}`),
    createNumberCell(pending),
    createCell(name === target && createElement("button", { "data-target": target }, "Send a test")),
  );
}

const loadChannels = createLoader(
  (channels) => {
    getElement("notifications").hidden = !channels.length;
    patchKeyedChildren(getElement("notification-targets"), channels.map(createChannelRow));
  },
  (error) => showResult(`Cannot load the targets: ${error.message}.`),
);

export const refreshNotifications = () => loadChannels(() => fetchJson("fleet/notifications"));

const formatResult = ({ name, error }) => (error ? `The test to ${name} failed: ${error}.` : `${name} accepted the test.`);

getElement("notification-targets").onclick = async ({ target: { dataset } }) => {
  if (!dataset.target) return;
  showResult(`Sending a test to ${dataset.target}…`);
  try {
    const results = await sendJson("fleet/notifications/test", { names: [dataset.target] }, "POST", TEST_TIMEOUT_MS);
    showResult(results.map(formatResult).join(" "));
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    showResult(`The test has no result: ${error.message}.`);
  }
  refreshNotifications();
};
