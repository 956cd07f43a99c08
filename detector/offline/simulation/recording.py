"""Writes a simulated recording of any duration, in chunks."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import soundfile
from tqdm import tqdm

from detector.offline.corpus import Corpus
from detector.offline.labels import Label
from detector.offline.simulation.dsp import RATE_HZ
from detector.offline.simulation.scenario import Scenario, simulate_scenario
from detector.threads import get_usable_core_count

MAX_CHUNK_DURATION_S = 300
MAX_THREAD_COUNT = 4  # each chunk in progress needs 400 MB
FIRST_SHOUT_S = 20.0


def write_recording(
    path: Path, seed: int, duration_s: float, corpus: Corpus | None, *, has_shouts: bool, amid: str | None = None
) -> list[Label]:
    """Write `duration_s` of audio to `path` and return its labels. Each chunk is a new train, starting at rest."""
    chunk_count = math.ceil(duration_s / MAX_CHUNK_DURATION_S)
    chunk_s, labels = duration_s / chunk_count, []
    first_shout_s = min(FIRST_SHOUT_S, chunk_s / 3) if has_shouts else None

    def simulate_chunk(index: int) -> Scenario:
        return simulate_scenario(seed + (index << 33), chunk_s, corpus, first_shout_s=first_shout_s, amid=amid)

    with (
        path.open("wb") as file,
        soundfile.SoundFile(file, "w", RATE_HZ, 1, "PCM_16", format=path.suffix[1:]) as audio,
        ThreadPoolExecutor(min(get_usable_core_count(), MAX_THREAD_COUNT)) as pool,
    ):
        scenarios = pool.map(simulate_chunk, range(chunk_count))
        for scenario in tqdm(scenarios, "simulating", chunk_count, leave=False, disable=None, delay=1):
            offset_s = audio.frames / RATE_HZ
            audio.write(scenario.audio)
            labels += [Label(label.start_s + offset_s, label.end_s + offset_s, label.name) for label in scenario.labels]
    return labels
