"""A scene: sounds mixed into background noise, with the frames in which each is audible."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from detector.core.types import FloatArray
from detector.offline.simulation import dsp
from detector.offline.simulation.dsp import FRAMES_PER_S, HOP
from detector.offline.training.recipe import Pool

MIN_ACTIVE_POWER_RATIO = 0.01  # relative to the sound's peak
MIN_AUDIBLE_POWER_RATIO = 0.25  # relative to the background
MAX_QUIET_BACKGROUND_GAIN = 0.2
NO_POOL = -1
MIN_REMAINING_FRAMES = FRAMES_PER_S // 2


@dataclass(frozen=True)
class SampledSound:
    """One of the sampler's sounds, after augmentation."""

    pool: Pool
    audio: FloatArray
    pool_index: int


@dataclass(frozen=True)
class SoundEvent:
    kind: str
    start_frame: int
    stop_frame: int  # excluding reverberation
    power: FloatArray  # in each frame of the scene; 0 where the sound is inactive or masked by the background
    pool_index: int = NO_POOL  # among the recipe's pools

    @property
    def is_audible(self) -> np.ndarray:
        return self.power > 0


@dataclass(frozen=True)
class Scene:
    audio: FloatArray
    events: list[SoundEvent]
    is_quiet: bool = False  # almost no background noise, as in a stationary carriage


class SceneBuilder:
    """Mixes sounds into `background`. SNRs refer to its level before `background_gain` is applied."""

    def __init__(
        self, rng: Generator, background: FloatArray, impulse_response: FloatArray | None, background_gain: float
    ) -> None:
        self.rng, self.background_gain = rng, background_gain
        self.scene = Scene(background * background_gain, [], is_quiet=background_gain < MAX_QUIET_BACKGROUND_GAIN)
        self._frame_count = len(background) // HOP
        self._impulse_response = impulse_response
        self._background_power = dsp.measure_band_power(background)

    def can_add_at(self, frame: int) -> bool:
        return frame < self._frame_count - MIN_REMAINING_FRAMES

    def merge_into_background(self) -> None:
        """Make the current mix the reference for the SNR of later sounds."""
        self._background_power = dsp.measure_band_power(self.scene.audio)
        self._background_power += self._background_power.mean() / 4  # a floor, for sounds that fall in a pause
        self.background_gain = 1.0

    def add_sound(self, sound: SampledSound, start_frame: int, snr_db: float) -> int:
        """Mix in `sound` at `start_frame`, which may be negative, and return its length in frames."""
        response_db = dsp.sample_eq_db(self.rng, 2.5) + dsp.make_slope_db(self.rng.normal(0, 0.8))
        wet = dsp.apply_filter(sound.audio, response_db, self._impulse_response)
        wet_power, dry_power = dsp.measure_band_power(wet), dsp.measure_band_power(sound.audio)
        noise_power = self._background_power[max(start_frame, 0) : max(start_frame + len(wet_power), 1)].mean()
        gain = dsp.compute_snr_gain(wet_power, noise_power, snr_db)
        dsp.add_at(self.scene.audio, wet * gain, start_frame * HOP)

        is_active = dry_power > dry_power.max() * MIN_ACTIVE_POWER_RATIO
        masking_power = noise_power * self.background_gain**2 * MIN_AUDIBLE_POWER_RATIO
        is_unmasked = wet_power[: len(dry_power)] * gain**2 > masking_power
        power = np.zeros(self._frame_count, np.float32)
        dsp.add_at(power, dry_power * (is_active & is_unmasked), start_frame)
        active_frames = start_frame + np.flatnonzero(is_active)
        span = int(active_frames[0]), int(active_frames[-1]) + 1
        self.scene.events.append(SoundEvent(sound.pool.kind, *span, power, sound.pool_index))
        return len(dry_power)
