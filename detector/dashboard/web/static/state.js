// The page's copy of the server's live state, synchronised by long polling.

import { getCarriageKey } from "./formatters.js";
import { fetchJson } from "./http_client.js";

const DISCONNECT_TIMEOUT_MS = 3000; // the server sends an update twice a second
const POLL_TIMEOUT_MS = 5000;
const RETRY_INTERVAL_MS = 500;

// Keys in snake case are copied from the server's updates.
export const state = {
  carriages: new Map(),
  changedCarriageKeys: new Set(),
  incidents: new Map(), // in descending order of urgency
  recent: [],
  problems: {},
  losses: [],
  user: null,
  now_s: 0,
  isDisconnected: false,
  isLoginRequired: false,
};

function applyUpdate({ is_snapshot: isSnapshot, carriages = [], removed = [], incidents = [], order, ...summary }) {
  for (const key of isSnapshot ? [...state.carriages.keys()] : removed) {
    state.carriages.delete(key);
    state.changedCarriageKeys.add(key);
  }
  for (const carriage of carriages) {
    state.carriages.set(getCarriageKey(carriage), carriage);
    state.changedCarriageKeys.add(getCarriageKey(carriage));
  }
  for (const incident of incidents) state.incidents.set(incident.number, incident);
  if (order) state.incidents = new Map(order.map((incidentId) => [incidentId, state.incidents.get(incidentId)]));
  Object.assign(state, summary);
}

// Polls for ever, and calls `onChange` directly after each response: a hidden tab gets no animation frames and only
// throttled timers, and must still play the alarm sound.
export async function pollUpdates(onChange) {
  let lastUpdateAtMs = performance.now();
  let cursor = "";
  let unauthorizedCount = 0;

  // A frozen server or a broken link closes no connection, so only a timeout can detect it.
  setInterval(() => {
    if (performance.now() - lastUpdateAtMs < DISCONNECT_TIMEOUT_MS) return;
    state.isDisconnected = true;
    onChange();
  }, RETRY_INTERVAL_MS);

  for (;;) {
    try {
      const { position, updates, user } = await fetchJson("live", { after: cursor }, POLL_TIMEOUT_MS);
      cursor = position;
      unauthorizedCount = 0;
      updates.forEach(applyUpdate);
      if (updates.length) lastUpdateAtMs = performance.now();
      Object.assign(state, { user, isLoginRequired: false });
      state.isDisconnected &&= !updates.length;
    } catch (error) {
      // During a handover, one request may still carry the old cookie.
      if (error.isLoginRequired && (++unauthorizedCount > 1 || !state.user)) {
        cursor = "";
        applyUpdate({ is_snapshot: true, order: [], recent: [], losses: [], user: null, isLoginRequired: true });
        onChange();
      }
      await new Promise((resolve) => setTimeout(resolve, RETRY_INTERVAL_MS));
      continue;
    }
    queueMicrotask(onChange); // so that a rendering error does not end the loop
  }
}
