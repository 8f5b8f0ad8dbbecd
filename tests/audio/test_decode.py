"""Decoding: formats, timestamps, tracks, sample scales and seeking."""

import os
import threading
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.io import wavfile

import emocnn
from emocnn import AudioError
from emocnn.audio.containers import TRAILING_AUDIO_WARNING, TRUNCATED_WARNING
from emocnn.audio.decode import AudioReader, read_sample_rate
from emocnn.audio.segmentation import Segmenter
from emocnn.audio.source import AudioSource, Segment
from emocnn.data.paths import find_audio_files
from tests.helpers import (
    CASES,
    INPUTS,
    SAMPLE_PATH,
    SAMPLE_RATE,
    compute_peak_correlation,
    encode_audio,
    read_audio,
    requires_inputs,
    write_audio,
)

SPEECH = read_audio()


def open_file(path, **options):
    return AudioReader(AudioSource(str(path)), **options)


def open_bytes(path):
    return AudioReader(AudioSource.from_bytes(path.read_bytes(), path.suffix))


def open_pipe(path):
    """Return a reader of a named pipe, to which a thread writes the file at ``path``."""
    pipe = Path(f"pipe-{path.name}")
    os.mkfifo(pipe)

    def write_pipe():
        with suppress(BrokenPipeError):
            pipe.write_bytes(path.read_bytes())

    threading.Thread(target=write_pipe, daemon=True).start()
    return open_file(pipe)


def decode_file(path):
    return open_file(path).read_signal(max_minutes=1)


def decode_array(samples):
    return AudioReader(AudioSource.from_array(samples, SAMPLE_RATE)).read_signal()


def find_utterance_starts(signal):
    segmenter = Segmenter()
    return [segment.start for segment, _ in (*segmenter.feed(signal), *segmenter.finish())]


def mux_tracks(path, *tracks, codec="pcm_s16le"):
    """Write a container in which each track is a list of (start in seconds, signal)."""
    with av.open(str(path), "w") as container:
        streams = [container.add_stream(codec, rate=SAMPLE_RATE, layout="mono") for _ in tracks]
        blocks = [
            (round(seconds * SAMPLE_RATE) + offset, track_index, signal[offset : offset + 320])
            for track_index, track in enumerate(tracks)
            for seconds, signal in track
            for offset in range(0, len(signal), 320)
        ]
        for timestamp, track_index, samples in sorted(blocks, key=lambda block: block[:2]):
            container.mux(streams[track_index].encode(make_audio_frame(samples, timestamp)))
        for stream in streams:
            container.mux(stream.encode(None))
    return path


def make_audio_frame(signal, timestamp):
    frame = av.AudioFrame.from_ndarray(signal[None], format="flt", layout="mono")
    frame.rate, frame.pts, frame.time_base = SAMPLE_RATE, timestamp, Fraction(1, SAMPLE_RATE)
    return frame


reuse_directory = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
parametrize_sources = pytest.mark.parametrize(
    "open_reader", [open_file, open_bytes, *[open_pipe] * (os.name == "posix")]
)


@reuse_directory
@given(
    rate=st.sampled_from([16_000, 22_050, 44_100, 96_000]),
    channel_count=st.integers(1, 6),
    encoding=st.sampled_from(
        ["WAV PCM_16", "WAV FLOAT", "FLAC PCM_24", "AIFF PCM_32", "CAF PCM_16"]
    ),
)
def test_signal_is_independent_of_sample_rate_bit_depth_and_layout(rate, channel_count, encoding):
    samples = np.tile(soxr.resample(SPEECH, SAMPLE_RATE, rate)[:, None], channel_count)
    container, subtype = encoding.split()
    path = write_audio(Path("clip.bin"), samples, rate, format=container, subtype=subtype)
    signal = decode_file(path)
    assert abs(len(signal) - len(SPEECH)) <= 1
    assert compute_peak_correlation(signal, SPEECH) > 0.999


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.m4a", "aac"),
        ("a.mp3", "mp3"),
        ("a.webm", "libopus"),
        ("a.ogg", "libopus"),
        ("a.wma", "wmav2"),
    ],
)
def test_compressed_formats_are_detected_by_content(name, codec):
    reader = open_file(encode_audio(Path(name), SPEECH, codec).rename("misnamed.wav"))
    assert compute_peak_correlation(reader.read_signal(), SPEECH) > 0.95
    assert reader.warning is None


def test_tags_with_invalid_utf8_are_ignored():
    path = encode_audio(Path("a.flac"), SPEECH, "flac", SAMPLE_RATE)
    path.write_bytes(path.read_bytes().replace(b"=Lavf", b"=\xe9\xff\xe9\xff"))
    assert compute_peak_correlation(decode_file(path), SPEECH) > 0.999


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.float64])
def test_arrays_are_decoded_in_any_dtype_and_axis_order(dtype):
    scale = 1 if dtype is np.float64 else np.iinfo(dtype).max + 1
    stereo = np.tile((SPEECH.astype(float) * scale).astype(dtype), (2, 1))
    for samples in (stereo, stereo.T, stereo[0]):
        assert np.array_equal(decode_array(samples), SPEECH)


def test_channels_in_opposite_phase_do_not_cancel():
    assert np.array_equal(decode_array(np.stack([SPEECH, -SPEECH])), SPEECH)


@reuse_directory
@given(suffix=st.sampled_from(["wav", "flac", "m4a", "ogg"]), seed=st.integers(0, 10**6))
def test_corrupt_file_returns_finite_audio_or_raises_audio_error(suffix, seed):
    codec = {"wav": "pcm_s16le", "flac": "flac", "m4a": "aac", "ogg": "libopus"}[suffix]
    content = bytearray(encode_audio(Path(f"a.{suffix}"), SPEECH[:SAMPLE_RATE], codec).read_bytes())
    rng = np.random.default_rng(seed)
    for offset in rng.integers(rng.choice([60, len(content)]), size=4):
        content[offset] = rng.integers(256)
    Path("corrupt").write_bytes(content[: rng.choice([len(content), len(content) // 2])])
    try:
        assert np.isfinite(decode_file("corrupt")).all()
    except AudioError as error:
        assert "\n" not in str(error)


def test_truncated_wav_sets_a_warning():
    Path("truncated.wav").write_bytes(SAMPLE_PATH.read_bytes()[:40_000])
    reader = open_file("truncated.wav")
    assert np.array_equal(reader.read_signal(), SPEECH[: (40_000 - 44) // 2])
    assert reader.warning == TRUNCATED_WARNING


def test_truncated_matroska_file_sets_a_warning():
    content = mux_tracks(Path("a.mkv"), [(0, SPEECH)]).read_bytes()
    reader = AudioReader(AudioSource.from_bytes(content[: len(content) // 2]))
    assert len(reader.read_signal()) < len(SPEECH) and reader.warning


@parametrize_sources
def test_unfinished_mp4_names_its_missing_index(open_reader):
    content = encode_audio(path := Path("memo.m4a"), SPEECH, "aac").read_bytes()
    path.write_bytes(content[: content.rindex(b"moov") - 4])
    with pytest.raises(AudioError, match=r"index \(moov box\) is missing"):
        open_reader(path).read_signal()


@parametrize_sources
def test_headerless_samples_without_a_suffix_suggest_pcm(open_reader):
    (path := Path("samples")).write_bytes(SAMPLE_PATH.read_bytes()[44:])
    with pytest.raises(AudioError, match="--pcm and --sample-rate"):
        open_reader(path).read_signal()


def test_playlist_does_not_open_another_file():
    write_audio(Path("other.wav"), SPEECH)
    Path("list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(AudioError, match="not audio"):
        decode_file("list.wav")


def test_recording_longer_than_the_limit_is_rejected():
    with pytest.raises(AudioError, match="limit of 60 s"):
        decode_file(write_audio(Path("long.wav"), np.zeros(61 * SAMPLE_RATE)))


@requires_inputs
def test_lossless_duplicates_have_identical_features():
    names = ["clean.wav", "same/float32.wav", "same/DICTAPHONE.WAV", "same/piped-no-length.wav"]
    values = emocnn.extract([INPUTS / name for name in names]).values
    assert values.shape == (4, 384)
    assert (values == values[0]).all()


@requires_inputs
def test_predict_and_extract_report_the_expected_status_for_edge_case_inputs(whisper_model):
    results = {os.path.relpath(row.file, INPUTS): row for row in whisper_model.predict(INPUTS)}
    assert len(results) >= 28
    for name, result in results.items():
        status = {"broken": "error", "no-speech": "no_speech"}.get(Path(name).parent.name, "ok")
        assert (result.status, result.label) == (status, "anger" if status == "ok" else None), name
        assert (result.message is None) == (status == "ok" and name != "cut-short.wav"), name
    failures = {
        (row.file, row.status, row.message) for row in results.values() if row.status != "ok"
    }
    skipped = emocnn.extract(INPUTS).skipped
    assert {(clip.file, clip.status, clip.message) for clip in skipped} == failures


@parametrize_sources
@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "pcm_s16le"), ("a.webm", "libopus")])
def test_start_delay_and_timestamp_gaps_become_silence(open_reader, name, codec):
    reader = open_reader(mux_tracks(Path(name), [(4, SPEECH), (15, SPEECH)], codec=codec))
    signal = reader.read_signal()
    assert len(signal) / SAMPLE_RATE == pytest.approx(15 + len(SPEECH) / SAMPLE_RATE, abs=0.05)
    assert find_utterance_starts(signal) == pytest.approx([3.8, 14.8], abs=0.2)
    assert reader.warning is None


@parametrize_sources
@pytest.mark.parametrize(
    ("name", "video_codec", "audio_codec"),
    [("a.mkv", "mpeg4", "aac"), ("a.flv", "flv", "aac"), ("a.ts", "mpeg2video", "mp2")],
)
def test_audio_that_starts_after_the_video_is_delayed(open_reader, name, video_codec, audio_codec):
    rng = np.random.default_rng(0)
    with av.open(name, "w") as container:
        video = container.add_stream(video_codec, rate=25, width=64, height=64)
        audio = container.add_stream(audio_codec, rate=SAMPLE_RATE, layout="mono")
        for _ in range(75):
            image = rng.integers(256, size=(64, 64, 3), dtype=np.uint8)
            container.mux(video.encode(av.VideoFrame.from_ndarray(image)))
        frame = make_audio_frame(SPEECH, 3 * SAMPLE_RATE)
        container.mux([*video.encode(None), *audio.encode(frame), *audio.encode(None)])
    reader = open_reader(Path(name))
    assert find_utterance_starts(reader.read_signal()) == pytest.approx([2.8], abs=0.2)
    assert reader.warning is None


def test_implausible_timestamp_jump_adds_no_silence():
    reader = open_file(mux_tracks(Path("a.mkv"), [(0, SPEECH), (10**6, SPEECH)]))
    assert np.array_equal(reader.read_signal(max_minutes=1), np.tile(SPEECH, 2))
    assert "jump" in reader.warning


@pytest.mark.parametrize("rate", [8_000, 44_100])
@pytest.mark.parametrize(("name", "codec"), [("a.m4a", "aac"), ("a.mp3", "mp3"), ("a.ts", "aac")])
def test_codec_delay_adds_no_silence(name, codec, rate):
    encode_audio(Path(name), SPEECH, codec, rate)
    with av.open(name) as container:
        expected_length = sum(frame.samples for frame in container.decode(audio=0))
    assert len(open_file(name, sample_rate=rate).read_signal()) == expected_length
    assert read_sample_rate(AudioSource(name)) == rate


@parametrize_sources
def test_default_track_is_the_one_with_speech(open_reader):
    noise = np.random.default_rng(0).normal(0, 0.1, 4 * SAMPLE_RATE).astype(np.float32)
    path = mux_tracks(Path("a.mkv"), [(0, 0 * noise)], [(0, noise)], [(0, SPEECH)])
    reader = open_reader(path)
    assert np.array_equal(reader.read_signal(), SPEECH)
    assert "track 3 was used" in reader.warning
    assert np.allclose(open_file(path, track=2).read_signal(), noise, atol=1e-4)
    for file in (path, SAMPLE_PATH):
        with pytest.raises(AudioError, match="no track 4"):
            open_file(file, track=4).read_signal()


@parametrize_sources
@pytest.mark.parametrize("subtypes", ["VORBIS VORBIS", "OPUS OPUS", "VORBIS OPUS VORBIS"])
def test_chained_ogg_is_decoded_to_the_end(open_reader, subtypes):
    path, links = Path("a.ogg"), []
    for subtype, rate in zip(subtypes.split(), (16_000, 48_000, 8_000), strict=False):
        signal = soxr.resample(SPEECH, SAMPLE_RATE, rate)
        links.append(write_audio(path, signal, rate, format="OGG", subtype=subtype).read_bytes())
    path.write_bytes(b"".join(links))
    signal = open_reader(path).read_signal()
    assert len(signal) == pytest.approx(len(links) * len(SPEECH), rel=0.02)
    assert compute_peak_correlation(signal[-len(SPEECH) :], SPEECH) > 0.8


@parametrize_sources
@pytest.mark.parametrize("endian", ["LITTLE", "BIG"])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
@pytest.mark.parametrize("has_stale_header", [False, True])
def test_wav_includes_trailing_audio_but_not_tags(open_reader, endian, subtype, has_stale_header):
    path = write_audio(Path("a.wav"), SPEECH[:-1], subtype=subtype, endian=endian)
    content = bytearray(path.read_bytes())
    if has_stale_header:
        size_offset = content.index(b"data") + 4
        content[size_offset : size_offset + 4] = (12_000).to_bytes(4, endian.lower())
    else:
        content += b"LIST" + (4000).to_bytes(4, endian.lower()) + b"INFO" + b"x" * 3996
    path.write_bytes(content)
    reader = open_reader(path)
    assert np.array_equal(reader.read_signal(), SPEECH[:-1])
    assert reader.warning == (TRAILING_AUDIO_WARNING if has_stale_header else None)


@parametrize_sources
@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64"])
@pytest.mark.parametrize("bit_depth", [16, 24, 32])
def test_full_scale_is_inferred_from_the_samples(open_reader, dtype, bit_depth):
    # The first seconds alone are quiet enough to suggest another scale.
    signal = np.concatenate([np.resize(np.float32([1, -1]) / 2**15, 9 * SAMPLE_RATE), SPEECH])
    samples = (signal.astype(float) * 2 ** (bit_depth - 1) + (bit_depth > 16)).astype(dtype)
    wavfile.write("a.wav", SAMPLE_RATE, samples)
    assert np.allclose(open_reader(Path("a.wav")).read_signal(), signal, atol=1e-6)
    assert np.allclose(decode_array(samples), signal, atol=1e-6)


def test_floats_are_rescaled_only_when_far_above_full_scale():
    for signal in (SPEECH / 1000, SPEECH * 1.5):
        assert np.array_equal(decode_array(signal), signal)
    with_outlier = SPEECH.copy()
    with_outlier[100] = 1e6
    assert decode_array(with_outlier)[200:].std() > SPEECH.std() / 20
    assert 0.5 < np.abs(decode_array(SPEECH * 20)).max() <= 1


@parametrize_sources
@pytest.mark.parametrize(
    ("name", "codec", "container", "rate"),
    [
        ("a.ULAW", "pcm_mulaw", "mulaw", 8_000),
        ("a.alaw", "pcm_alaw", "alaw", 8_000),
        ("a.g722", "g722", "g722", 16_000),
        ("a.sln16", "pcm_s16le", "s16le", 16_000),
        ("a.gsm", "pcm_s16le", "wav", 16_000),
    ],
)
def test_headerless_formats_are_detected_by_suffix(open_reader, name, codec, container, rate):
    path = encode_audio(Path(name), 0.5 * SPEECH, codec, rate, format=container)
    signal = open_reader(path).read_signal()
    assert abs(len(signal) - len(SPEECH)) < 10
    assert compute_peak_correlation(signal, SPEECH) > 0.9


def test_directory_scan_skips_source_code_with_an_audio_suffix():
    encode_audio(Path("call.ts"), SPEECH, "aac")
    Path("call.pcm").write_bytes(SAMPLE_PATH.read_bytes()[44:])
    Path("silent.al").write_bytes(b"\x55" * 8000)
    Path("app.ts").write_text("Greeting = 'héllo';\n" * 50)
    Path("app.mts").write_text("export {};", "utf-16")
    Path("app.sln").write_text("\nMicrosoft Visual Studio Solution File\n" * 9)
    assert find_audio_files(Path()) == ["call.pcm", "call.ts", "silent.al"]
    with pytest.raises(AudioError, match="states no sample rate"):
        decode_file("call.pcm")


@reuse_directory
@given(
    container=st.sampled_from(["WAV", "FLAC", "OGG", "CAF"]),
    rate=st.sampled_from([16_000, 22_050]),
    centiseconds=st.lists(st.tuples(st.integers(-100, 1300), st.integers(-100, 1300)), max_size=5),
)
def test_segments_equal_slices_of_the_whole_signal(container, rate, centiseconds):
    path = Path(f"{container}{rate}")
    if not path.exists():
        stereo = np.random.default_rng(0).normal(0, 0.1, (10 * rate, 2))
        write_audio(path, stereo, rate, format=container)
    whole = np.concatenate(list(open_file(path).iter_channel_blocks()))[:, 1]
    segments = [Segment(start / 100, end / 100) for start, end in centiseconds]
    results = list(open_file(path).read_segments(segments, channel=2))
    assert sorted(index for index, _ in results) == list(range(len(segments)))
    for index, signal in results:
        expected = whole[slice(*(160 * max(0, time) for time in centiseconds[index]))]
        if len(expected):
            assert len(signal) == len(expected) and np.allclose(signal, expected, atol=1e-5)
        else:
            assert isinstance(signal, AudioError)


@pytest.mark.parametrize("container", ["WAV", "FLAC"])
def test_reading_a_segment_seeks_in_a_long_file(container, monkeypatch):
    whole = np.tile(SPEECH, 50)
    path = write_audio(Path("long"), whole, format=container)
    read_sizes, original_read = [], soundfile.SoundFile.read

    def record_read(sound, size, *args, **kwargs):
        read_sizes.append(size)
        return original_read(sound, size, *args, **kwargs)

    monkeypatch.setattr(soundfile.SoundFile, "read", record_read)
    signal = open_file(path).read_signal(Segment(80, 81), max_minutes=1)
    assert 0 < sum(read_sizes) < 3 * SAMPLE_RATE
    assert np.array_equal(signal, whole[80 * SAMPLE_RATE : 81 * SAMPLE_RATE])
    with pytest.raises(AudioError, match="limit of 60 s"):
        open_file(path).read_signal(Segment(start=2), max_minutes=1)


@requires_inputs
def test_regression_files_decode_to_the_expected_audio():
    expected = read_audio(INPUTS / "clean.wav")
    for name in ("64-bit", "big-endian", "float-at-integer-scale"):
        assert np.array_equal(decode_file(CASES / "decoding" / f"{name}.wav"), expected)
    for name, seconds in (
        ("chain-same-serial.ogg", 3.76),
        ("chain-same-serial.opus", 3.76),
        ("header-too-short.wav", 10.63),
    ):
        signal = decode_file(CASES / "decoding" / name)
        assert len(signal) / SAMPLE_RATE == pytest.approx(seconds, abs=0.01)
    for name, starts in (
        ("audio-starts-late.mp4", [4.9, 8.8, 12.7]),
        ("dropout.webm", [0.9, 4.7, 8.6]),
    ):
        signal = decode_file(CASES / "times" / name)
        assert find_utterance_starts(signal) == pytest.approx(starts, abs=0.1)
    calls = list(map(Path, find_audio_files(CASES / "calls")))
    assert len(calls) == 5
    for path in [*calls, CASES / "decoding" / "speech-on-track-2.mkv"]:
        assert path.suffix == ".pcm" or compute_peak_correlation(decode_file(path), expected) > 0.85
