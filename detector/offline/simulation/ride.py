"""Simulates a ride on a random train: a speed profile drives the rolling noise, motor tones and other sounds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from detector.core.types import PHASES, FloatArray
from detector.offline.simulation import dsp, noise_events
from detector.offline.simulation.dsp import BINS_HZ, FRAMES_PER_S, HOP

STANDBY, COMPRESSOR, DEPARTURE, CRUISE, ARRIVAL = range(len(PHASES))

RECORDING_LABELS = (*PHASES, "ride", "vehicle", "squeal", "door", "chime")
PHASE_DURATIONS_S = {STANDBY: (10, 32), DEPARTURE: (10, 24), CRUISE: (12, 60), ARRIVAL: (10, 24)}
DOOR_WARNINGS = (noise_events.synthesise_buzzer, noise_events.synthesise_jingle)

Recordings = Mapping[str, Sequence[FloatArray]]
"""Recorded train sounds by corpus label, which replace synthetic ones at random."""


@dataclass(frozen=True)
class Ride:
    audio: FloatArray  # about unit power in the voice band at cruising speed
    phases: np.ndarray  # an index into PHASES for every 10 ms


@dataclass(frozen=True)
class _Span:
    phase: int
    start: int  # in frames
    stop: int


def simulate_ride(
    rng: Generator,
    duration_s: float,
    recordings: Recordings | None = None,
    *,
    time_compression: float = 1.0,
    starts_at_rest: bool = False,
) -> Ride:
    """Simulate a ride. `time_compression` divides each phase's duration. `starts_at_rest` starts it in a station."""
    frame_count = int(np.ceil(duration_s * FRAMES_PER_S))
    offset = 0 if starts_at_rest else int(rng.integers(120 * FRAMES_PER_S))
    spans, speed = _sample_speed_profile(rng, offset + frame_count, time_compression)
    spans = [_Span(span.phase, span.start - offset, span.stop - offset) for span in spans if span.stop > offset]
    ride = _RideSynthesiser(rng, recordings or {}, spans, speed[offset : offset + frame_count]).synthesise_ride()
    return Ride(ride.audio[: dsp.seconds_to_samples(duration_s)], ride.phases)


def _sample_speed_profile(rng: Generator, frame_count: int, time_compression: float) -> tuple[list[_Span], FloatArray]:
    """Return the phases in order, and each frame's speed as a fraction of the maximum."""
    spans: list[_Span] = []
    speeds = []
    frame = 0
    while frame < frame_count:
        start_speed, end_speed = rng.uniform(0.75, 1) * np.array([1, rng.uniform(0.85, 1.05)])
        for phase, range_s in PHASE_DURATIONS_S.items():
            progress = np.linspace(0, 1, int(rng.uniform(*range_s) * FRAMES_PER_S / time_compression))
            exponent = rng.uniform(1, 1.5)
            speeds.append(
                {
                    STANDBY: 0 * progress,
                    DEPARTURE: start_speed * (1 - (1 - progress) ** exponent),
                    CRUISE: start_speed + (end_speed - start_speed) * progress,
                    ARRIVAL: end_speed * (1 - progress ** rng.uniform(0.85, 1.2)),
                }[phase]
            )
            if frame < frame_count:
                spans.append(_Span(phase, frame, frame + len(progress)))
            frame += len(progress)
    return spans, np.concatenate(speeds)


class _RideSynthesiser:
    def __init__(self, rng: Generator, recordings: Recordings, spans: list[_Span], speed: FloatArray) -> None:
        self.rng, self.recordings, self.spans, self.speed = rng, recordings, spans, speed
        self.frame_count, self.length = len(speed), len(speed) * HOP
        self.phases = np.zeros(self.frame_count, np.int8)
        for span in spans:
            self.phases[max(span.start, 0) : span.stop] = span.phase
        self.standby_db = rng.uniform(-26, -7)

    def synthesise_ride(self) -> Ride:
        rng = self.rng
        audio = self._synthesise_auxiliaries() * dsp.db_to_gain(self.standby_db) + self._synthesise_rolling_noise()
        is_motor_recorded = "departure" in self.recordings and rng.random() < 0.2
        audio += self._mix_recorded_motor() if is_motor_recorded else self._synthesise_motor()
        for span in self.spans:
            if span.phase == STANDBY:
                self._add_station_sounds(audio, span)
            elif span.phase != DEPARTURE and rng.random() < 0.4:
                is_braking = span.phase == ARRIVAL
                frame = span.stop - rng.integers(100, 400) if is_braking else rng.integers(span.start, span.stop)
                squeal = self._sample_sound("squeal", noise_events.synthesise_squeal)
                self._add_sound(audio, squeal, frame, rng.uniform(-18, 0))
        return Ride(audio, self.phases)

    def _sample_sound(self, label: str, synthesise: Callable[[Generator], FloatArray]) -> FloatArray:
        if label in self.recordings and self.rng.random() < 0.5:
            recording = dsp.choose_random(self.rng, self.recordings[label])[: dsp.seconds_to_samples(5)]
            return dsp.apply_fade(dsp.change_speed(recording, dsp.log_uniform(self.rng, 0.8, 1.25)), 0.02, 0.1)
        return synthesise(self.rng)

    def _add_sound(self, audio: FloatArray, sound: FloatArray, frame: int | np.integer, level_db: float) -> None:
        dsp.add_at(audio, dsp.normalise_band_power(sound) * dsp.db_to_gain(level_db), int(frame) * HOP)

    def _sample_stationary_noise(self, labels: tuple[str, ...], response_db: FloatArray) -> FloatArray:
        """Return a recording with one of `labels` and a flattened envelope, or noise shaped by `response_db`."""
        rng = self.rng
        candidates = [self.recordings[label] for label in labels if label in self.recordings]
        if candidates and rng.random() < 0.5:
            clip = dsp.choose_random(rng, dsp.choose_random(rng, candidates))
            audio = dsp.change_speed(clip, dsp.log_uniform(rng, 0.7, 1.4))
            power = dsp.measure_band_power(audio)
            smoothed_power = np.convolve(np.pad(power, 75, "edge"), np.ones(151) / 151, "valid") + power.mean() / 100
            envelope = np.sqrt(smoothed_power)
            audio = dsp.apply_filter(audio / dsp.resample_curve(envelope, len(audio)), dsp.sample_eq_db(rng, 4))
            return dsp.normalise_band_power(dsp.crop_or_loop(rng, audio, self.length))
        noise = dsp.generate_noise(rng, self.length)
        return dsp.normalise_band_power(dsp.apply_filter(noise, response_db + dsp.sample_eq_db(rng, 2, 40)))

    def _synthesise_auxiliaries(self) -> FloatArray:
        """Synthesise the continuous noise of the fans and the converter."""
        rng = self.rng
        fans_db = dsp.make_slope_db(rng.uniform(-8, -3)) + dsp.sample_eq_db(rng, 3)
        fans = self._sample_stationary_noise(("standby", "vehicle"), fans_db)
        hum_hz = np.full(self.length, dsp.choose_random(rng, (50, 60, 100, 120, dsp.log_uniform(rng, 150, 1200))))
        hum_db = dsp.make_slope_db(rng.uniform(-14, -4)) + dsp.sample_eq_db(rng, 8, 40)
        hum = dsp.apply_filter(dsp.generate_pulses(hum_hz), hum_db)
        return fans + dsp.normalise_band_power(hum) * dsp.db_to_gain(rng.uniform(-28, -2))

    def _synthesise_rolling_noise(self) -> FloatArray:
        """Synthesise wheel and air noise whose level and brightness follow the speed."""
        rng, speed = self.rng, self.speed
        resonance_db = dsp.make_peak_db(dsp.log_uniform(rng, 300, 1400), rng.uniform(0.4, 1.2), rng.uniform(0, 14))
        noise = self._sample_stationary_noise(
            ("ride", "cruise"), dsp.make_slope_db(rng.uniform(-10, -3)) + resonance_db
        )
        level_db = rng.uniform(16, 32) * np.log10(speed + 1e-3)
        level_db += rng.uniform(0.3, 2.5) * dsp.smooth_noise(rng, self.frame_count, rng.uniform(200, 900))
        level_db += rng.uniform(0, 1.5) * dsp.smooth_noise(rng, self.frame_count, rng.uniform(8, 60))
        response_db = level_db[:, None] + np.outer(speed - 1, dsp.make_slope_db(rng.uniform(0, 3)))
        for _ in range(2):  # tunnels, curves and corrugated rail
            modulation = np.tanh(2 * dsp.smooth_noise(rng, self.frame_count, rng.uniform(300, 1500)))
            response_db += np.outer(modulation, dsp.sample_eq_db(rng, rng.uniform(0.5, 2.5), 10))
        if rng.random() < 0.5:  # a resonance at the speed divided by the corrugation's wavelength
            centre_hz = dsp.log_uniform(rng, 300, 1200) * speed[:, None] + 1
            response_db += rng.uniform(3, 12) * np.exp(-(((BINS_HZ / centre_hz - 1) / rng.uniform(0.04, 0.25)) ** 2))
        if rng.random() < 0.5:
            rail_position = np.cumsum(speed) / FRAMES_PER_S * rng.uniform(0.5, 1.5)
            for axle in (0, rng.uniform(0.08, 0.15), 0.6, 0.7)[: dsp.choose_random(rng, (2, 4))]:
                impacts = np.diff(np.floor(rail_position + axle), prepend=np.floor(axle))
                decay = np.convolve(impacts, 0.75 ** np.arange(12))[: self.frame_count, None]
                response_db += rng.uniform(2, 10) * decay
        return dsp.compute_istft(dsp.compute_stft(noise) * dsp.db_to_gains(response_db))

    def _synthesise_motor(self) -> FloatArray:
        """Synthesise gear and motor tones that follow the speed, and inverter tones that follow the load."""
        rng, speed = self.rng, self.speed
        load = np.array([0, 0, 1, rng.uniform(0.1, 0.7), rng.uniform(0.4, 1)])[self.phases]
        load = np.convolve(np.pad(load, 30, "edge"), np.hanning(61) / 30, "valid")
        mix = np.zeros(self.length, np.float32)
        for _ in range(rng.integers(1, 5)):
            pitch_hz = dsp.resample_curve(speed * dsp.log_uniform(rng, 250, 3000), self.length)
            level = load * speed ** rng.uniform(0.1, 0.9)
            level *= dsp.db_to_gains(3 * dsp.smooth_noise(rng, self.frame_count, 120))
            tone = dsp.generate_partials(pitch_hz, (1, 2), (rng.uniform(-8, 0), rng.uniform(-25, -3)))
            mix += tone * dsp.resample_curve(level, self.length)
        if rng.random() < 0.6:
            # The carrier is constant below `sync_speed`. Above, it follows the motor and drops at each mode change.
            sync_speed, step = rng.uniform(0.12, 0.4), rng.uniform(1.3, 1.9)
            carrier_ratio = step ** (np.log(np.maximum(speed / sync_speed, 1)) / np.log(step) % 1)
            carrier_hz = dsp.resample_curve(dsp.log_uniform(rng, 250, 2200) * carrier_ratio, self.length)
            sidebands = 1 + np.cos(dsp.integrate_phase(dsp.resample_curve(speed * rng.uniform(80, 350), self.length)))
            level = load * (speed > 0) * np.clip(1.2 - speed / rng.uniform(0.4, 1), 0, 1)
            whine = dsp.generate_partials(carrier_hz, (1, 2, 3), rng.uniform(-14, 0, 3).tolist())
            mix += whine * sidebands * dsp.resample_curve(level, self.length)
        return dsp.apply_filter(mix, dsp.sample_eq_db(rng, 4, 16)) * dsp.db_to_gain(rng.uniform(-28, -5))

    def _mix_recorded_motor(self) -> FloatArray:
        mix = np.zeros(self.length, np.float32)
        level_db = self.rng.uniform(-12, 0)
        for span in self.spans:
            if span.phase in (DEPARTURE, ARRIVAL) and (clips := self.recordings.get(PHASES[span.phase])):
                clip = dsp.choose_random(self.rng, clips)
                sweep = dsp.change_speed(clip, len(clip) / ((span.stop - span.start) * HOP))
                fades_s = (0.1, 2) if span.phase == DEPARTURE else (2, 0.1)
                self._add_sound(mix, dsp.apply_fade(sweep, *fades_s), span.start, level_db)
        return mix

    def _add_station_sounds(self, audio: FloatArray, span: _Span) -> None:
        """Add doors, the door warning, air releases and the compressor to `audio` during `span`."""
        rng = self.rng
        for label, synthesise, frame in (
            ("door", noise_events.synthesise_door, span.start + rng.integers(50, 250)),
            ("chime", dsp.choose_random(rng, DOOR_WARNINGS), span.stop - rng.integers(550, 850)),
            ("door", noise_events.synthesise_door, span.stop - rng.integers(300, 500)),
        ):
            if rng.random() < 0.75 and frame > span.start:
                sound = self._sample_sound(label, synthesise)
                self._add_sound(audio, sound, frame, self.standby_db + rng.uniform(0, 15))
        for _ in range(rng.integers(3)):
            is_pump = rng.random() < 0.5
            max_duration_s = (span.stop - span.start) / FRAMES_PER_S / 2
            duration_s = min(rng.uniform(3, 9) if is_pump else rng.uniform(0.6, 2.5), max_duration_s)
            sound = (noise_events.synthesise_pump if is_pump else noise_events.synthesise_air_release)(rng, duration_s)
            if is_pump and "compressor" in self.recordings and rng.random() < 0.5:
                clip = dsp.choose_random(rng, self.recordings["compressor"])
                clip = dsp.change_speed(clip, dsp.log_uniform(rng, 0.75, 1.3))
                sound = dsp.apply_fade(dsp.crop_or_loop(rng, clip, len(sound)), 0.05, 0.1)
            start = int(rng.integers(span.start, span.stop - len(sound) // HOP))
            self._add_sound(audio, sound, start, self.standby_db + rng.uniform(5, 18))
            self.phases[max(start, 0) : max(start + len(sound) // HOP, 0)] = COMPRESSOR
