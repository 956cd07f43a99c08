// The alarm sound. It is on by default, and a warning bar appears whenever the page cannot play it.

import { getElement, setText } from "./dom.js";

const REPEAT_INTERVAL_MS = 10000;
const ESCALATED_REPEAT_INTERVAL_MS = 3000;
const TONE_DURATION_S = 0.22;
const TONE_PATTERNS_HZ = {
  alarm: [988, 784, 988, 784],
  escalated: [1319, 988, 1319, 988, 1319, 988],
  disconnected: [330, 262],
};

const audioContext = new AudioContext();
let isMuted = false; // not persisted, so that the next shift does not inherit it
let lastPlayedAtMs = -Infinity;
let playedAlarmKeys = new Set();
let requested = { pattern: null, alarmKeys: [] };

function playTones(frequenciesHz) {
  frequenciesHz.forEach((frequency, index) => {
    const startS = audioContext.currentTime + index * TONE_DURATION_S;
    const oscillator = new OscillatorNode(audioContext, { frequency });
    const envelope = new GainNode(audioContext);
    envelope.gain.setValueAtTime(0.3, startS).exponentialRampToValueAtTime(0.01, startS + TONE_DURATION_S);
    oscillator.connect(envelope).connect(audioContext.destination);
    oscillator.start(startS);
    oscillator.stop(startS + TONE_DURATION_S);
  });
}

function updateSound() {
  const isEnabled = !isMuted && audioContext.state === "running";
  setText(getElement("sound"), isEnabled ? "Sound on" : "Sound off");
  getElement("sound").ariaPressed = isEnabled;
  getElement("mute-warning").hidden = isEnabled;
  setText(getElement("mute-hint"), `Click ${isMuted ? "here" : "anywhere"} to turn the sound on.`);

  const { pattern, alarmKeys } = requested;
  const intervalMs = pattern === "escalated" ? ESCALATED_REPEAT_INTERVAL_MS : REPEAT_INTERVAL_MS;
  const hasNewAlarm = alarmKeys.some((key) => !playedAlarmKeys.has(key));
  if (isEnabled && pattern && (hasNewAlarm || performance.now() - lastPlayedAtMs > intervalMs)) {
    playTones(TONE_PATTERNS_HZ[pattern]);
    lastPlayedAtMs = performance.now();
    playedAlarmKeys = new Set(alarmKeys);
  }
}

// Repeats `pattern`, a key of TONE_PATTERNS_HZ or null for silence. A new key in `alarmKeys` plays it immediately.
export function setAlarmSound(pattern, alarmKeys) {
  requested = { pattern, alarmKeys };
  updateSound();
}

function setMuted(shouldMute) {
  isMuted = shouldMute;
  if (!isMuted) audioContext.resume().then(() => requested.pattern || playTones([784]));
  updateSound();
}

// Browsers suspend an AudioContext until the first user gesture.
for (const eventType of ["click", "keyup"]) addEventListener(eventType, () => audioContext.resume());
audioContext.onstatechange = updateSound;
getElement("sound").onclick = () => setMuted(getElement("sound").ariaPressed === "true");
getElement("mute-warning").onclick = () => setMuted(false);
