"""Speaker changes, clustering and the diarizer's buffering, with synthetic model outputs."""

from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.diarization import compute_errors, count_mixed_utterances
from emocnn.audio import diarization
from emocnn.audio.diarization import Diarizer
from emocnn.audio.source import Segment
from emocnn.audio.speaker_changes import (
    SpeakerModels,
    Subsegment,
    extract_subsegments,
    find_turn_starts,
    locate_changes,
)
from emocnn.audio.speaker_clustering import cluster_speakers, run_forward_backward
from tests.helpers import SAMPLE_RATE, read_audio

SENTENCE = np.pad(read_audio(), SAMPLE_RATE // 2)
VOICES = np.random.default_rng(2000).normal(0, 1, (2, 48))  # No noise has this seed.


def create_subsegments(speakers, seed, boundary="utterance"):
    noise = np.random.default_rng(seed).normal(0, 1, (len(speakers), 48))
    embeddings = VOICES[speakers] + noise
    return [Subsegment(index, boundary, row, 1.0) for index, row in enumerate(embeddings)]


def diarize_sentences(speakers, block_size, lookahead_seconds=5):
    """Return each segment and its delay. The mock embedding reads the speaker from the offset."""
    signal = np.concatenate([SENTENCE + speaker * np.float32(2) for speaker in speakers])
    rng = np.random.default_rng(0)
    models = SpeakerModels(
        lambda samples: np.ones(len(samples) // 270, int),
        lambda samples: VOICES[int(samples.mean() > 1)] + rng.normal(0, 1, 48),
    )
    diarizer, output = Diarizer(models, lookahead_seconds), []
    for start in range(0, len(signal), block_size):
        min_start = diarizer.min_pending_start
        for segment, _ in diarizer.feed(signal[start : start + block_size]):
            assert segment.start >= min_start
            output.append((segment, (start + block_size) / SAMPLE_RATE - segment.end))
    return output + [(segment, None) for segment, _ in diarizer.finish()]


@given(st.integers(1, 7), st.integers(0, 1000))
def test_forward_backward_equals_enumeration_of_all_paths(step_count, seed):
    rng = np.random.default_rng(seed)
    logits, change_logits = rng.normal(0, 3, (step_count, 2)), rng.normal(0, 3, step_count - 1)
    paths = np.array(list(product((0, 1), repeat=step_count)))
    weights = np.exp(paths @ logits + (np.abs(np.diff(paths)) @ change_logits)[:, None])
    expected = np.log(paths.T @ weights) - np.log((1 - paths).T @ weights)
    assert run_forward_backward(logits, change_logits) == pytest.approx(expected)


@given(st.integers(0, 1000), st.sampled_from([20, 100, 400]))
@settings(max_examples=8)
def test_two_speakers_are_recovered_and_one_is_not_split(seed, count):
    speakers = np.random.default_rng(seed).permutation(count) < 0.3 * count
    labels = cluster_speakers(create_subsegments(speakers.astype(int), seed))
    assert np.array_equal(labels ^ labels[0], speakers ^ speakers[0])
    assert not cluster_speakers(create_subsegments([0] * count, seed)).any()


@pytest.mark.parametrize("count", [1, 2, 5])
def test_identical_embeddings_are_one_speaker(count):
    assert not cluster_speakers(create_subsegments([0], 0) * count).any()


@pytest.mark.parametrize(
    ("runs", "expected_frames"),
    [
        ([(1, 100), (0, 20), (2, 100)], [110]),  # The middle of the pause.
        ([(1, 100), (4, 40), (2, 100), (3, 50)], [120, 240]),  # The middle of the overlap.
        ([(1, 100), (2, 5), (1, 100)], []),
        ([(1, 100), (4, 60), (1, 100)], []),  # A backchannel.
        ([(0, 100)], []),
    ],
)
def test_changes_lie_between_turns(runs, expected_frames):
    classes = [value for value, count in runs for _ in range(count)]
    assert [index / 270 for index in locate_changes(classes)] == pytest.approx(
        expected_frames, 0.02
    )


def test_embeddings_reveal_a_change_that_the_segmentation_model_missed():
    assert find_turn_starts(create_subsegments([0] * 4 + [1] * 3, 0, "pause")) == [0, 4]
    assert find_turn_starts(create_subsegments([0] * 7, 0, "speech")) == [0]


@pytest.mark.parametrize(("seconds", "expected_starts"), [(0.5, [0]), (1.5, [0, 1])])
def test_detected_change_between_similar_embeddings_needs_long_turns(seconds, expected_starts):
    subsegments = [
        Subsegment(index, boundary, VOICES[0], seconds)
        for index, boundary in enumerate(["utterance", "change"])
    ]
    assert find_turn_starts(subsegments) == expected_starts


@given(st.integers(1, 13 * SAMPLE_RATE), st.integers(0, 1000))
def test_subsegments_partition_any_utterance(sample_count, seed):
    rng = np.random.default_rng(seed)
    classes = rng.integers(7, size=40).repeat(rng.integers(20, 60, 40))
    models = SpeakerModels(lambda samples: classes[: (len(samples) - 721) // 270], np.atleast_1d)
    subsegments = extract_subsegments(rng.normal(size=sample_count), models)
    starts = [subsegment.start for subsegment in subsegments]
    assert starts[0] == 0
    assert all(0 < b - a < 2.2 * SAMPLE_RATE for a, b in pairwise([*starts, sample_count]))
    assert all(len(subsegment.embedding) for subsegment in subsegments)


def test_speaker_numbers_persist_with_bounded_history_and_delay(monkeypatch):
    monkeypatch.setattr(diarization, "_MAX_HISTORY_PER_SPEAKER", 12)
    cluster_sizes = []

    def record_size(subsegments, prior_logit):
        cluster_sizes.append(len(subsegments))
        return cluster_speakers(subsegments, prior_logit)

    monkeypatch.setattr(diarization, "cluster_speakers", record_size)
    # The second speaker starts late, and the first is then absent for longer than the history.
    speakers = [1] * 5 + [0, 0, 1] + [0] * 10 + [1, 0, 1, 1, 0]
    output = diarize_sentences(speakers, SAMPLE_RATE // 2)
    assert [segment.speaker for segment, _ in output] == [str(2 - s) for s in speakers]
    assert all(5 <= delay <= 11 for _, delay in output if delay is not None)
    assert len(cluster_sizes) > 5 and max(cluster_sizes) < 2 * 12 + 15


def test_labels_are_independent_of_block_size():
    outputs = [diarize_sentences([0, 1, 1, 0, 1, 0], size) for size in (3001, 10**7)]
    first, second = ([segment for segment, _ in output] for output in outputs)
    assert first == second


def test_error_rate_of_a_worked_example():
    reference = [Segment(0, 10, speaker="a"), Segment(8, 20, speaker="b")]
    output = [Segment(1, 12, speaker="2"), Segment(12, 23, speaker="1")]
    errors = compute_errors(reference, output)
    assert (errors.total, errors.missed, errors.false_alarm, errors.confusion) == (22, 3, 3, 2)
    assert errors.error_rate == pytest.approx(8 / 22)
    assert errors.accuracy == pytest.approx(17 / 19)
    assert count_mixed_utterances(reference, output) == 1
