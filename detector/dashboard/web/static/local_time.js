// Conversions between Unix time and the browser's time zone. A wall time is Unix time plus the zone's UTC offset.

const MAX_UTC_OFFSET_S = 86400;

export const getUtcOffsetS = (unixS) => -new Date(unixS * 1000).getTimezoneOffset() * 60;
export const toWallTimeS = (unixS) => unixS + getUtcOffsetS(unixS);

// Returns the Unix times at which clocks show `wallS`, in order: two when they go back, and none when they skip it.
export function findUnixTimes(wallS) {
  const offsetsS = new Set([getUtcOffsetS(wallS - MAX_UTC_OFFSET_S), getUtcOffsetS(wallS + MAX_UTC_OFFSET_S)]);
  return [...offsetsS].map((offsetS) => wallS - offsetS).filter((unixS) => toWallTimeS(unixS) === wallS);
}

export const isAmbiguousTime = (unixS) => findUnixTimes(toWallTimeS(Math.floor(unixS))).length > 1;

// Returns the Unix time at which the local day begins that lies `dayCount` days after that of `unixS`.
export function getDayStartS(unixS, dayCount = 0) {
  const date = new Date(unixS * 1000);
  return new Date(date.getFullYear(), date.getMonth(), date.getDate() + dayCount) / 1000;
}
