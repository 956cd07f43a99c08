// Renders one carriage's levels, phases, health and events as SVG.

import { createSvgElement } from "../dom.js";
import { DAY_S, formatDate, formatTime, formatTimeOfDay, getHealthLabels, getPhaseLabels } from "../formatters.js";
import { findUnixTimes, getUtcOffsetS, toWallTimeS } from "../local_time.js";
import { getIncidentUrl } from "../router.js";

const LEFT_MARGIN = 76;
const RIGHT_MARGIN = 12;
const HEIGHT = 330;
const LANE_Y = { events: 16, level: 56, phase: 226, health: 264, times: 318 };
const LEVEL_HEIGHT = 150;
const BAND_HEIGHT = 30;
const MIN_LEVEL_DBFS = -90;
const MAX_SAMPLE_GAP_S = 25; // a longer gap between samples is drawn as a gap
const MIN_WIDTH = { symbol: 16, label: 105, tick: 150 };
const TICK_STEPS_S = [5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200];

const createText = (x, y, text, anchor = "middle") => createSvgElement("text", { x, y, "text-anchor": anchor }, text);
const getScale = (svg) => svg.clientHeight / HEIGHT; // follows the font size, so that a wall display is legible
export const getPlotWidthPx = (svg) => svg.clientWidth - (LEFT_MARGIN + RIGHT_MARGIN) * getScale(svg);
const levelToY = (dbfs) => LANE_Y.level + LEVEL_HEIGHT * Math.min(Math.max(dbfs / MIN_LEVEL_DBFS, 0), 1);

function createBand(lane, [symbol, label], { from_s: fromS, to_s: toS, cause }, timeToX) {
  const x = timeToX(fromS);
  const width = Math.max(timeToX(toS) - x, 1);
  const text = width > MIN_WIDTH.label ? `${symbol} ${label}` : symbol;
  return createSvgElement(
    "g",
    { class: `band ${label.toLowerCase()}` },
    createSvgElement("title", {}, `${label}, from ${formatTime(fromS)}${cause ? `: ${cause}` : ""}`),
    createSvgElement("rect", { x, y: LANE_Y[lane], width, height: BAND_HEIGHT }),
    width > MIN_WIDTH.symbol && createText(x + width / 2, LANE_Y[lane] + 20, text),
  );
}

// Merges consecutive `samples` with the same phase into periods.
function getPhaseRuns(samples, nowS) {
  const runs = [];
  samples.forEach(({ at_s: atS, phase }, index) => {
    const toS = Math.min(samples[index + 1]?.at_s ?? nowS, atS + MAX_SAMPLE_GAP_S);
    const run = runs.at(-1);
    if (run?.phase === phase && run.to_s >= atS) run.to_s = toS;
    else runs.push({ phase, from_s: atS, to_s: toS });
  });
  return runs;
}

function createLevelPath(samples, timeToX) {
  const commands = samples.map(({ at_s: atS, level_dbfs: levelDbfs }, index) => {
    const previous = samples[index - 1];
    const isContinuous = Number.isFinite(previous?.level_dbfs) && atS - previous.at_s < MAX_SAMPLE_GAP_S;
    return levelDbfs === null ? "" : `${isContinuous ? "L" : "M"}${timeToX(atS)} ${levelToY(levelDbfs)}h0`;
  });
  return createSvgElement("path", { class: "level", d: commands.join("") });
}

// Returns [event type, symbol].
function getMarkerStyle(event) {
  if (event.test) return ["test", "T"];
  if (event.quiet) return ["quiet", "☾"];
  return event.severity === "alarm" ? ["alarm", "▲"] : ["notice", "○"];
}

function createMarker(event, timeToX) {
  const [eventType, symbol] = getMarkerStyle(event);
  const title = createSvgElement("title", {}, `${eventType}, ${formatTime(event.at_s)}`);
  const text = createText(timeToX(event.at_s), LANE_Y.events + 22, symbol);
  const attributes = { class: `marker ${eventType}` };
  return event.incident
    ? createSvgElement("a", { ...attributes, href: getIncidentUrl(event.incident) }, title, text)
    : createSvgElement("g", attributes, title, text);
}

// Returns the Unix times from `fromS` to `toS` at which the wall time is a multiple of `stepS`.
function getTickTimes(fromS, toS, stepS) {
  const offsetsS = [fromS, toS].map(getUtcOffsetS);
  const timesS = [];
  const firstWallS = Math.ceil((fromS + Math.min(...offsetsS)) / stepS) * stepS;
  for (let wallS = firstWallS; wallS <= toS + Math.max(...offsetsS); wallS += stepS)
    timesS.push(...findUnixTimes(wallS));
  return timesS.filter((atS) => atS >= fromS && atS <= toS).sort((a, b) => a - b);
}

// Creates grid lines and labels at round local times.
function createTicks(fromS, toS, width, timeToX) {
  const minStepS = ((toS - fromS) * MIN_WIDTH.tick) / width;
  const stepS = TICK_STEPS_S.find((candidateS) => candidateS >= minStepS) ?? Math.ceil(minStepS / DAY_S) * DAY_S;
  return getTickTimes(fromS, toS, stepS).flatMap((atS) => {
    const x = timeToX(atS);
    const label = toWallTimeS(atS) % DAY_S ? formatTimeOfDay(atS) : formatDate(atS);
    const gridLine = createSvgElement("path", { class: "grid", d: `M${x} ${LANE_Y.level}v${LEVEL_HEIGHT}` });
    return [gridLine, createText(x, LANE_Y.times, label, x > width - MIN_WIDTH.label / 2 ? "end" : "middle")];
  });
}

export function renderTimeline(svg, { from_s: fromS, to_s: toS, samples, periods, events }, nowS) {
  const width = svg.clientWidth / getScale(svg);
  const right = width - RIGHT_MARGIN;
  const timeToX = (atS) =>
    LEFT_MARGIN + (right - LEFT_MARGIN) * Math.min(Math.max((atS - fromS) / (toS - fromS), 0), 1);
  const visibleSamples = samples.filter((sample) => sample.at_s >= fromS && sample.at_s <= toS);
  svg.setAttribute("viewBox", `0 0 ${width} ${HEIGHT}`);
  svg.replaceChildren(
    ...[0, -30, -60, MIN_LEVEL_DBFS].flatMap((dbfs) => [
      createSvgElement("path", { class: "grid", d: `M${LEFT_MARGIN} ${levelToY(dbfs)}H${right}` }),
      createText(LEFT_MARGIN - 8, levelToY(dbfs) + 5, `${dbfs} dBFS`, "end"),
    ]),
    ...["events", "phase", "health"].map((lane) => createText(LEFT_MARGIN - 8, LANE_Y[lane] + 20, lane, "end")),
    ...createTicks(fromS, toS, width, timeToX),
    createLevelPath(visibleSamples, timeToX),
    ...getPhaseRuns(visibleSamples, nowS).map((run) => createBand("phase", getPhaseLabels(run.phase), run, timeToX)),
    ...periods.map((period) => createBand("health", getHealthLabels(period.health), period, timeToX)),
    ...events.map((event) => createMarker(event, timeToX)),
  );
}
