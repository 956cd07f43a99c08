// Groups the incidents that report one sound, and orders the groups for the person at this screen.

import { compareNames } from "../formatters.js";
import { getMostUrgent, isOwnIncident } from "../incident_status.js";
import { state } from "../state.js";

const MAX_LEADING_COUNT = 3; // of escalated groups, and of other waiting ones, so that neither buries the other

const canGroup = (a, b) =>
  (a.stage === "closed") === (b.stage === "closed") && !a.shelved_until_s === !b.shelved_until_s;

const compareLoudness = (a, b) =>
  (b.level_dbfs ?? -Infinity) - (a.level_dbfs ?? -Infinity) || compareNames(a.carriage, b.carriage);

// Returns the connected components of the server's `related` links, in the server's order of urgency.
function findGroups() {
  const ungrouped = new Map(state.incidents);
  const groups = [];
  for (const [incidentId, first] of ungrouped) {
    ungrouped.delete(incidentId);
    const group = [first];
    for (const member of group) {
      const related = member.related.map((id) => ungrouped.get(id)).filter((other) => other && canGroup(first, other));
      for (const other of related) ungrouped.delete(other.number);
      group.push(...related);
    }
    groups.push(group.sort(compareLoudness));
  }
  return groups;
}

function getCategory(group) {
  const incident = getMostUrgent(group);
  if (group.some(isOwnIncident) && !incident.shelved_until_s) return "own";
  if (incident.is_escalated) return "escalated";
  return incident.is_waiting ? "waiting" : "other";
}

// Returns arrays of incidents, each with the loudest carriage first. The user's own come first, then the escalated.
export function listIncidentGroups() {
  const { own = [], escalated = [], waiting = [], other = [] } = Object.groupBy(findGroups(), getCategory);
  const leading = [escalated, waiting].flatMap((groups) => groups.splice(0, MAX_LEADING_COUNT));
  return [...own, ...leading, ...escalated, ...waiting, ...other];
}

export const listOpenIncidents = () => [...state.incidents.values()].filter(({ stage }) => stage !== "closed");

// Returns the count of open incidents that exceed the server's limit for the page.
export const countUnlistedIncidents = () => Math.max((state.open_alarms ?? 0) - listOpenIncidents().length, 0);
