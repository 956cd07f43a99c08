import logging
import subprocess
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

from detector import scan
from detector.audio import files
from detector.audio.files import AudioFile, find_recordings
from detector.errors import InputError
from tests.support import audio
from tests.support.machine import require_program

DURATION_S = 12
SCREAM_START_S = 9.5
VIDEO_INPUT = f"-f lavfi -i color=s=64x48:r=5:d={DURATION_S}"


@pytest.fixture(scope="module")
def source_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "source.wav"
    ride = audio.mix_at_times(audio.make_ride(DURATION_S), audio.make_scream(), SCREAM_START_S)
    soundfile.write(path, soxr.resample(ride, 16_000, 48_000), 48_000)
    return path


@pytest.fixture
def encode_ride(source_path, tmp_path):
    def run_ffmpeg(file_name, options=""):
        command = [require_program("ffmpeg"), "-v", "error", "-i", source_path, *options.split(), tmp_path / file_name]
        subprocess.run(command, check=True)
        return tmp_path / file_name

    return run_ffmpeg


@pytest.fixture
def without_pyav(monkeypatch):
    monkeypatch.setattr(files, "find_spec", lambda _: None)


def read_samples(path, block_duration_s=1):
    with AudioFile(path) as file:
        samples = np.concatenate(list(file.read_blocks(block_duration_s)))
        assert file.duration_s == pytest.approx(len(samples) / file.rate_hz, abs=0.2)
    return samples


def scan_start_times_s(path):
    return [result.start_s for result in scan(path) if result.type == "shout"]


@pytest.mark.parametrize(
    ("file_name", "options"),
    [
        ("a.m4a", ""),
        ("lossless.M4A", "-c:a alac"),
        ("a.aac", ""),
        ("a.wma", ""),
        ("a.webm", ""),
        ("variable.mp3", "-q:a 4 -write_xing 0"),
        ("a.mp4", f"{VIDEO_INPUT} -ac 2"),
        ("fragments.mp4", f"{VIDEO_INPUT} -movflags frag_keyframe+empty_moov"),
        ("surround.mov", f"{VIDEO_INPUT} -ac 8 -c:a pcm_s16le"),
        ("segment.mkv", "-output_ts_offset 900"),
        ("camera.avi", f"{VIDEO_INPUT} -c:a pcm_alaw -ar 8000"),
        ("a.ts", f"{VIDEO_INPUT} -c:v mpeg4"),
        ("file:with?signs%d.m4a", ""),
    ],
)
def test_phone_or_video_format_is_scanned_completely(encode_ride, tmp_path, capfd, file_name, options):
    path = encode_ride(file_name, options)
    assert find_recordings([tmp_path]) == [path]
    assert scan_start_times_s(path) == pytest.approx([SCREAM_START_S], abs=0.3)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("suffix", "options", "second_options"),
    [
        *((suffix, "", "") for suffix in ("mp3", "ogg", "wav")),
        *((suffix, "-fflags +bitexact", "") for suffix in ("ogg", "opus")),
        *(
            (suffix, "", "-ar 32000 -ac 2")
            for suffix in ("aac", "aiff", "au", "caf", "flac", "m4a", "mp3", "ogg", "w64")
        ),
        *((suffix, "", "-ar 32000") for suffix in ("avi", "mkv", "ts", "wma")),
        ("oga", "-c:a flac", "-ar 32000"),
        ("ogv", f"{VIDEO_INPUT} -fflags +bitexact", ""),
        ("wav", "-c:a pcm_s24le -ac 2 -rf64 always", "-ar 32000"),
    ],
)
def test_concatenated_files_are_read_completely(encode_ride, suffix, options, second_options):
    options += f" -ss {SCREAM_START_S - 1}"
    path = encode_ride(f"a.{suffix}", f"{options} {second_options}")
    first_part = encode_ride(f"b.{suffix}", options).read_bytes() if second_options else path.read_bytes()
    path.write_bytes(first_part + path.read_bytes() + first_part)
    part_duration_s = DURATION_S - SCREAM_START_S + 1
    shouts = [result for result in scan(path, hold_s=0.5) if result.type == "shout"]
    assert [shout.start_s for shout in shouts] == pytest.approx(1 + part_duration_s * np.arange(3), abs=0.3)


def test_parts_after_a_damaged_part_are_read(write_wav):
    path = write_wav(np.random.default_rng(0).uniform(-0.5, 0.5, 16_000), "a.flac")
    part = path.read_bytes()
    path.write_bytes(part + part[:60] + part)
    blocks = []
    with AudioFile(path) as file, pytest.raises(InputError, match="part 2 of 3"):
        blocks.extend(file.read_blocks(1))
    assert sum(map(len, blocks)) == 32_000


def test_audio_before_damage_is_read_with_long_blocks(write_wav):
    path = write_wav(np.random.default_rng(0).uniform(-0.5, 0.5, 160_000), "a.flac")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    blocks = []
    with AudioFile(path) as file, pytest.raises(InputError, match="damaged after 5 s"):
        blocks.extend(file.read_blocks(20))
    assert 72_000 <= sum(map(len, blocks)) <= 80_000


def test_concatenated_wav_with_stale_header_is_split(write_wav):
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, (200_000, 2))
    path = write_wav(samples, subtype="PCM_24")
    part = path.read_bytes()
    path.write_bytes(b"RIFF" + bytes(4) + part[8:] + part)
    np.testing.assert_allclose(read_samples(path), np.tile(samples, (2, 1)), atol=1e-6)


@contextmanager
def open_pipe(path):
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as process:
        yield Path(f"/dev/fd/{process.stdout.fileno()}")


@pytest.mark.parametrize("file_name", ["a.wav", "a.ogg"])
def test_concatenated_files_in_a_pipe_raise_input_error(write_wav, one_scream, file_name):
    path = write_wav(one_scream, file_name)
    path.write_bytes(path.read_bytes() * 2)
    with open_pipe(path) as pipe_path, pytest.raises(InputError, match="give the file itself"):
        scan_start_times_s(pipe_path)


@pytest.mark.parametrize("is_pipe", [False, True])
@pytest.mark.parametrize(
    ("declared_bits", "pad_words"),
    [
        (32, lambda words: words & 0xFFFFFF),
        (24, lambda words: words & 0xFFFFFF),
        (24, lambda words: words),
        (24, lambda words: words << 8),
    ],
)
def test_padded_wav_is_decoded_exactly(write_wav, one_scream, declared_bits, pad_words, is_pipe):
    words = (np.pad(one_scream, (16_000, 0)) * 2**23).astype(np.int32)
    path = write_wav(pad_words(words), subtype="PCM_32")
    data = path.read_bytes()
    path.write_bytes(data[:34] + bytes([declared_bits]) + data[35:])
    with open_pipe(path) if is_pipe else nullcontext(path) as input_path, AudioFile(input_path) as file:
        np.testing.assert_array_equal(np.concatenate(list(file.read_blocks(0.5)))[:, 0], words / 2**23)


def test_audio_gap_does_not_shift_later_times(encode_ride):
    path = encode_ride("a.mkv", "-af aselect=not(between(t\\,2\\,5))")
    assert scan_start_times_s(path) == pytest.approx([SCREAM_START_S], abs=0.3)


def test_blocks_have_requested_length(encode_ride):
    path = encode_ride("a.m4a")
    with AudioFile(path) as file:
        *blocks, last_block = file.read_blocks(0.04)
    assert {len(block) for block in blocks} == {1920}
    np.testing.assert_array_equal(np.concatenate([*blocks, last_block]), read_samples(path, 600))


@pytest.mark.parametrize("declared_s", [0, 1])
@pytest.mark.parametrize(
    ("container", "subtype"),
    [
        *(("WAV", subtype) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT", "ULAW")),
        *((container, "PCM_16") for container in ("WAVEX", "RF64", "W64", "AIFF", "AU", "CAF")),
    ],
)
def test_stale_header_does_not_truncate_audio(write_wav, without_pyav, container, subtype, declared_s):
    samples = np.random.default_rng(0).uniform(-1, 1, (48_000, 2))
    complete_path = write_wav(samples, "complete", format=container, subtype=subtype)
    stale_path = write_wav(samples[: declared_s * 16_000], "stale", format=container, subtype=subtype)
    header_bytes = write_wav(samples[:0], "empty", format=container, subtype=subtype).stat().st_size
    stale_path.write_bytes(stale_path.read_bytes()[:header_bytes] + complete_path.read_bytes()[header_bytes:])
    np.testing.assert_array_equal(read_samples(stale_path), read_samples(complete_path))


def test_stale_header_does_not_truncate_compressed_wav(encode_ride):
    path = encode_ride("a.wav", "-c:a adpcm_ima_wav")
    header, _, data_chunk = path.read_bytes().partition(b"data")
    path.write_bytes(header + b"data" + (10_240).to_bytes(4, "little") + data_chunk[4:])
    assert scan_start_times_s(path) == pytest.approx([SCREAM_START_S], abs=0.3)


def make_chunk(chunk_id, length):
    return chunk_id + length.to_bytes(4, "little") + b"\x7f" * length


@pytest.mark.parametrize(
    "trailer", [make_chunk(b"iXML", 5000), make_chunk(b"LIST", 30) + make_chunk(b"id3 ", 9000), b"ID3\4" * 999]
)
def test_trailing_metadata_is_not_decoded_as_audio(write_wav, trailer):
    path = write_wav(np.zeros(16_000))
    path.write_bytes(path.read_bytes() + trailer)
    assert read_samples(path).shape == (16_000, 1)


@pytest.mark.parametrize(
    ("file_name", "options", "corrupt_bytes", "cause"),
    [
        ("a.m4a", "-movflags faststart", lambda data: data[: len(data) // 2], "damaged after [56] s"),
        ("a.m4a", "", lambda data: data[: len(data) // 2], "never finished"),
        ("a.m4a", "", lambda data: data[:20_000] + b"\xaa" * 30_000 + data[50_000:], "s cannot be decoded"),
        ("a.ogg", "", lambda data: data[:20_000] + bytes(30_000) + data[50_000:], "damaged"),
        ("a.mp4", f"{VIDEO_INPUT} -an", bytes, "no sound track"),
    ],
)
def test_missing_audio_raises_input_error(encode_ride, file_name, options, corrupt_bytes, cause):
    path = encode_ride(file_name, options)
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with pytest.raises(InputError, match=cause):
        scan_start_times_s(path)


def test_playlist_is_not_followed(encode_ride, tmp_path):
    encode_ride("a.m4a")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.m4a\n")
    with pytest.raises(InputError, match="not audio"):
        AudioFile(tmp_path / "list.mp4")


@pytest.mark.parametrize(("file_name", "options"), [("a.m4a", ""), ("variable.mp3", "-q:a 4 -write_xing 0")])
def test_missing_pyav_error_names_extra(encode_ride, without_pyav, file_name, options):
    with pytest.raises(InputError, match="tools extra"):
        scan_start_times_s(encode_ride(file_name, options))


def test_libsndfile_mp3_output_is_independent_of_block_length(encode_ride, without_pyav):
    path = encode_ride("a.mp3")
    np.testing.assert_allclose(read_samples(path, 0.02)[:, 0], soundfile.read(path)[0], atol=1e-6)


@pytest.fixture
def input_directory(tmp_path):
    for name in ("in/a.WAV", "in/a.txt", "in/a.speed.csv", "in/b.txt", "in/c.dat", "in/._a.WAV", "linked/d.m4a"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "in/link").symlink_to(tmp_path / "linked")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    return tmp_path / "in"


def test_directory_search_finds_each_recording_once(input_directory):
    assert [path.name for path in find_recordings([input_directory])] == ["a.WAV", "d.m4a"]


def test_directory_search_logs_skipped_files(input_directory, caplog):
    with caplog.at_level(logging.WARNING):
        find_recordings([input_directory])
    assert [Path(message.split()[0]).name for message in caplog.messages] == ["._a.WAV", "b.txt", "c.dat"]
