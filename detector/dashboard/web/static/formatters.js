// Labels and text formatting. Each state has a symbol and a label, so that none depends on colour alone.

import { isAmbiguousTime } from "./local_time.js";

export const MINUTE_S = 60;
export const HOUR_S = 3600;
export const DAY_S = 86400;

// Each value is [symbol, label], and for a health state also a description.
export const ALARM_LABELS = ["▲", "Alarm"];
export const QUIET_LABELS = ["☾", "Quiet"];
export const PHASE_LABELS = new Map([
  ["standby", ["■", "Stand-by"]],
  ["compressor", ["≈", "Compressor"]],
  ["departure", ["↗", "Departure"]],
  ["cruise", ["→", "Cruise"]],
  ["arrival", ["↘", "Arrival"]],
  ["unknown", ["?", "Unknown"]],
]);
// In descending order of severity.
export const FAULT_LABELS = new Map([
  ["deaf", ["⊘", "Deaf", "it cannot hear"]],
  ["lost", ["✕", "Lost", "its power, network or process is gone"]],
  ["silent", ["…", "Silent", "no heartbeat; it may be out of radio range"]],
  ["missing", ["□", "Missing", "it is expected, and its box has not reported"]],
  ["stopped", ["‖", "Stopped", "it was shut down"]],
  ["degraded", ["!", "Degraded", "it still listens"]],
]);
const HEALTH_LABELS = new Map([
  ...FAULT_LABELS,
  ["online", ["✓", "Online", "it listens"]],
  ["retired", ["–", "Retired", ""]],
]);

const ASCII_SPELLINGS = { Œ: "OE", Æ: "AE", Ø: "O", Ł: "L", Đ: "D", "’": "'", "–": "-" };

const TIME_FORMAT = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DATE_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });
const OFFSET_FORMAT = new Intl.DateTimeFormat("en", { timeZoneName: "shortOffset" });

export const getPhaseLabels = (phase) => PHASE_LABELS.get(phase) ?? PHASE_LABELS.get("unknown");
export const getHealthLabels = (health) => HEALTH_LABELS.get(health);
export const getCarriageKey = (box) => `${box.train}/${box.carriage}`;
export const getTimeZone = () => Intl.DateTimeFormat().resolvedOptions().timeZone;
export const compareNames = new Intl.Collator(undefined, { numeric: true }).compare;
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const joinNonEmpty = (parts, separator) => parts.filter(Boolean).join(separator);

// Folds `text` for a search, as the server's text_folding.py does. The upper case equates ß with ss.
export function foldText(text) {
  const letters = text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase().toUpperCase().normalize("NFC");
  return Array.from(letters, (letter) => ASCII_SPELLINGS[letter] ?? letter).join("").replace(/\s+/g, " ").trim();
}

export const formatCarriageName = (box) => `Train ${box.train} · carriage ${box.carriage}`;
export const formatShortName = (box) => `${box.train} · ${box.carriage}`;
export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const formatPercent = (fraction) => `${Math.round(fraction * 100)} %`;
export const formatVerdict = (verdict) => (verdict === "real" ? "✓ Real" : "False");
export const formatDate = (unixS) => DATE_FORMAT.format(unixS * 1000);
export const formatUtcOffset = (unixS) =>
  OFFSET_FORMAT.formatToParts(unixS * 1000).at(-1).value.replace("GMT", "UTC");

// Formats `unixS`, by default with its UTC offset only if clocks show that time twice because they go back.
export const formatTimeOfDay = (unixS, { hasOffset = isAmbiguousTime(unixS) } = {}) =>
  joinNonEmpty([TIME_FORMAT.format(unixS * 1000), hasOffset && formatUtcOffset(unixS)], " ");
export const formatDateTime = (unixS, options) => `${formatDate(unixS)}, ${formatTimeOfDay(unixS, options)}`;

// Formats a period, either limit of which may be absent.
export const formatPeriod = ({ from_s: fromS, to_s: toS }) =>
  joinNonEmpty([fromS && `from ${formatDateTime(Number(fromS))}`, toS && `until ${formatDateTime(Number(toS))}`], " ");

// Formats `unixS` as a time of day, with the date unless it is today.
export function formatTime(unixS) {
  const isToday = new Date(unixS * 1000).toDateString() === new Date().toDateString();
  return isToday ? formatTimeOfDay(unixS) : formatDateTime(unixS);
}

// Formats `durationS` in its two largest units, since one unit alone could drop almost half of it.
export function formatDuration(durationS) {
  if (durationS < 9.95 && durationS % 1) return `${Math.max(durationS, 0).toFixed(1)} s`;
  const roundedS = Math.max(Math.round(durationS), 0);
  const formatInUnits = (majorS, majorUnit, minorS, minorUnit) => {
    const remainder = Math.floor((roundedS % majorS) / minorS);
    return `${Math.floor(roundedS / majorS)} ${majorUnit}${remainder ? ` ${remainder} ${minorUnit}` : ""}`;
  };
  if (roundedS >= DAY_S) return formatInUnits(DAY_S, "d", HOUR_S, "h");
  if (roundedS >= HOUR_S) return formatInUnits(HOUR_S, "h", MINUTE_S, "min");
  return roundedS >= MINUTE_S ? formatInUnits(MINUTE_S, "min", 1, "s") : `${roundedS} s`;
}

// A record is an event or an incident. They share their fields, and only an incident has `outbursts`.
export const isIncident = (record) => "outbursts" in record;
export const getIncidentId = (record) => (isIncident(record) ? record.number : record.incident);
export const usesArrivalTime = (record) => record.box_at_s !== null;
// Returns whether `at_s` is only the latest possible onset of `record`.
export const isUndated = (record) => usesArrivalTime(record) && !record.has_clock_offset;

export function formatRecordTime(record, format = formatTime) {
  const estimatePrefix = isUndated(record) ? "≤ " : "≈ ";
  return `${usesArrivalTime(record) ? estimatePrefix : ""}${format(record.at_s)}`;
}
