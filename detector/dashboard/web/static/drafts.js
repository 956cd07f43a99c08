// Unsent notes and unconfirmed actions. They survive a reload of the tab, and belong to the person who made them.

import { HOUR_S } from "./formatters.js";
import { canAct } from "./session.js";
import { state } from "./state.js";

const STORAGE_KEY = "drafts";
const MAX_AGE_MS = 12 * HOUR_S * 1000;
const EMPTY_DRAFT = { text: "", request: null };

const storedDrafts = JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "[]");
const draftByKey = new Map(storedDrafts.filter(([, draft]) => Date.now() - draft.savedAtMs < MAX_AGE_MS));

const saveDrafts = () => sessionStorage.setItem(STORAGE_KEY, JSON.stringify([...draftByKey]));
const getAnonymousKey = (incidentId) => `${incidentId}/`;
const getKey = (incidentId) => getAnonymousKey(incidentId) + (canAct() ? state.user.name : "");

// Returns the current user's draft: the note's `text`, and the `request` that awaits confirmation, if any.
// A draft that was typed while nobody was logged in belongs to the person who then logs in.
export function getDraft(incidentId) {
  const [key, anonymousKey] = [getKey(incidentId), getAnonymousKey(incidentId)];
  if (!draftByKey.has(key) && draftByKey.has(anonymousKey)) {
    draftByKey.set(key, draftByKey.get(anonymousKey));
    draftByKey.delete(anonymousKey);
    saveDrafts();
  }
  return draftByKey.get(key) ?? EMPTY_DRAFT;
}

export const hasDraftText = (incidentId) => getDraft(incidentId).text.trim() !== "";

export function updateDraft(incidentId, changes) {
  const draft = { ...getDraft(incidentId), ...changes, savedAtMs: Date.now() };
  if (draft.text || draft.request) draftByKey.set(getKey(incidentId), draft);
  else draftByKey.delete(getKey(incidentId));
  saveDrafts();
}
