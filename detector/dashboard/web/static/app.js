// The entry point: renders the live state, and switches between views.

import { getElement, setText } from "./dom.js";
import { openFleet, refreshFleet } from "./fleet/inventory.js";
import { formatTime } from "./formatters.js";
import { openCarriage, refreshCarriage } from "./history/carriage.js";
import { openHistory } from "./history/history.js";
import { openIncident } from "./history/incident.js";
import { openRanking, openShift } from "./history/summaries.js";
import { renderBanner } from "./live/banner.js";
import { renderCards } from "./live/cards.js";
import { summarizeFleet } from "./live/fleet_summary.js";
import { listIncidentGroups } from "./live/incident_groups.js";
import { renderLists } from "./live/lists.js";
import { renderTrains } from "./live/trains.js";
import { getCurrentQuery, getCurrentView } from "./router.js";
import { canAct, renderSession } from "./session.js";
import { pollUpdates, state } from "./state.js";

const REFRESH_INTERVAL_MS = 2000;
const VIEWS = new Map([
  ["history", { open: openHistory }],
  ["shift", { open: openShift }],
  ["noisiest", { open: openRanking }],
  ["incident", { open: openIncident, refresh: openIncident }],
  ["carriage", { open: openCarriage, refresh: refreshCarriage }],
  ["fleet", { open: openFleet, refresh: refreshFleet }],
]);

const scrollPositionByUrl = new Map();
let activeView = "live";
let renderedUserKey = "";
let isRefreshing = false;

function renderLiveState() {
  const fleetSummary = summarizeFleet();
  const incidentGroups = listIncidentGroups();
  renderBanner(fleetSummary, incidentGroups);
  renderCards(incidentGroups);
  renderSession();
  renderLists(fleetSummary);
  renderTrains(fleetSummary);
  state.changedCarriageKeys.clear();
  setText(getElement("clock"), state.now_s ? formatTime(state.now_s) : "");
  const userKey = JSON.stringify([state.user?.name, state.user?.role]);
  if (userKey !== renderedUserKey) openCurrentView();
  renderedUserKey = userKey;
}

// Opens the view that the URL names. Without a login it opens the live view, and leaves the URL for after the login.
function openCurrentView() {
  activeView = VIEWS.has(getCurrentView()) && canAct() ? getCurrentView() : "live";
  for (const view of document.querySelectorAll(".view")) view.hidden = view.id !== activeView;
  for (const link of document.querySelectorAll("nav a"))
    link.ariaCurrent = link.dataset.view === activeView ? "page" : null;
  VIEWS.get(activeView)?.open(getCurrentQuery());
}

async function refreshView() {
  if (isRefreshing || document.hidden) return;
  isRefreshing = true;
  try {
    await VIEWS.get(activeView)?.refresh?.(getCurrentQuery());
  } finally {
    isRefreshing = false;
  }
}

function applyTheme(theme) {
  if (!theme) return;
  localStorage.theme = theme;
  document.documentElement.dataset.theme = theme;
}

getElement("theme").onclick = () => {
  const currentTheme = localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  applyTheme(currentTheme === "dark" ? "light" : "dark");
};
getElement("find-train").oninput = renderLiveState;
getElement("all-faults").ontoggle = renderLiveState;
history.scrollRestoration = "manual";
onhashchange = ({ oldURL, newURL }) => {
  scrollPositionByUrl.set(oldURL, scrollY);
  const scrollPosition = scrollPositionByUrl.get(newURL) ?? 0;
  openCurrentView();
  scrollTo(0, activeView === "live" ? 0 : scrollPosition);
};
applyTheme(localStorage.theme);
setInterval(refreshView, REFRESH_INTERVAL_MS);
pollUpdates(renderLiveState);
