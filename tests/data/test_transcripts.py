"""The JSON of transcription services, in the shapes of their documentation and SDK types."""

import gzip
import json
import random
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import emocnn
from emocnn.data.annotations import read_segments
from emocnn.errors import CorpusError
from tests.helpers import SAMPLE_PATH, SAMPLE_RATE, read_audio, write_audio

# Start, end, text and speaker index.
WORDS = [
    (0.5, 0.9, "Still", 0),
    (0.9, 1.4, "waiting.", 0),
    (1.5, 1.9, "Sorry,", 1),
    (2.0, 2.4, "madam.", 1),
    (4.0, 4.5, "Hello?", 1),
]
TURNS = [(0.5, 1.4, "Still waiting.", 0), (1.5, 2.4, "Sorry, madam.", 1), (4.0, 4.5, "Hello?", 1)]


def read_turns(document):
    Path("call.json").write_text(json.dumps(document))
    results = read_segments("call.json", "call.wav")
    assert not any(result.error for result in results)
    segments = [result.clip.segment for result in results]
    return [(s.start, s.end, s.text, s.speaker, s.channel) for s in segments]


def build_expected(speakers, channels=(None, None)):
    return [(start, end, text, speakers[i], channels[i]) for start, end, text, i in TURNS]


def build_aws_times(start, end):
    return {"start_time": str(start), "end_time": str(end)}


def build_aws_items(words, get_labels=lambda _: {}):
    items = []
    for start, end, text, index in words:
        word = text.rstrip(".,?")
        item = {"type": "pronunciation", "alternatives": [{"confidence": "1.0", "content": word}]}
        items.append(item | build_aws_times(start, end) | get_labels(index))
        if mark := text.removeprefix(word):
            items.append({"type": "punctuation", "alternatives": [{"content": mark}]})
    return items


def build_aws(**results):
    results = {"transcripts": [{"transcript": "..."}], "items": build_aws_items(WORDS), **results}
    return {"jobName": "job", "accountId": "1", "status": "COMPLETED", "results": results}


def build_deepgram(*channels, utterances=None):
    def convert_word(start, end, text, speaker):
        word = {"word": text.lower().strip(".,?"), "punctuated_word": text, "speaker": speaker}
        return word | {"start": start, "end": end, "confidence": 0.9}

    alternatives = [{"words": [convert_word(*word) for word in words]} for words in channels]
    results = {"channels": [{"alternatives": [a]} for a in alternatives], "utterances": utterances}
    return {"metadata": {"request_id": "1", "channels": len(channels)}, "results": results}


def build_assemblyai_entries(entries, speakers, channels=(None, None)):
    return [
        {"start": int(start * 1000), "end": int(end * 1000), "text": text, "confidence": 0.9}
        | {"speaker": speakers[index], "channel": channels[index]}
        for start, end, text, index in entries
    ]


def build_assemblyai(**fields):
    return {"id": "1", "status": "completed", "text": "...", "error": None, **fields}


def test_aws_audio_segments_and_items_give_the_same_turns():
    segments = [
        build_aws_times(start, end) | {"transcript": text, "speaker_label": f"spk_{index}"}
        for start, end, text, index in TURNS
    ]
    labeled_items = build_aws_items(WORDS, lambda index: {"speaker_label": f"spk_{index}"})
    intervals = {"channel_label": "ch_0", "speakers": 2, "segments": segments}
    for results in (
        {"audio_segments": segments},
        {"items": labeled_items},
        {"speaker_labels": intervals},
    ):
        assert read_turns(build_aws(**results)) == build_expected(["spk_0", "spk_1"])


def test_aws_channel_identification_names_speakers_by_channel():
    channels = [
        {"channel_label": f"ch_{i}", "items": build_aws_items([w for w in WORDS if w[3] == i])}
        for i in (0, 1)
    ]
    document = build_aws(channel_labels={"channels": channels, "number_of_channels": 2})
    assert read_turns(document) == build_expected("12", (1, 2))


def test_aws_call_analytics_has_roles_and_milliseconds():
    roles = ["CUSTOMER", "AGENT"]
    turns = [
        {"BeginOffsetMillis": start * 1000, "EndOffsetMillis": end * 1000, "Content": text}
        | {"ParticipantRole": roles[index]}
        for start, end, text, index in TURNS
    ]
    assert read_turns({"Participants": [], "Transcript": turns}) == build_expected(roles)


def test_deepgram_utterances_and_words_give_the_same_turns():
    utterances = [
        {"start": start, "end": end, "transcript": text, "speaker": index, "channel": 0}
        for start, end, text, index in TURNS
    ]
    assert read_turns(build_deepgram([], utterances=utterances)) == build_expected("01")
    assert read_turns(build_deepgram(WORDS)) == build_expected("01")


def test_deepgram_speakers_of_different_channels_differ():
    left, right = ([(*word[:3], 0) for word in WORDS if word[3] == index] for index in (0, 1))
    assert read_turns(build_deepgram(left, right)) == build_expected("12", (1, 2))
    right[-1] = WORDS[-1]
    assert [turn[3] for turn in read_turns(build_deepgram(left, right))] == ["1-0", "2-0", "2-1"]


def test_assemblyai_times_are_milliseconds():
    turns, words = (build_assemblyai_entries(entries, "AB") for entries in (TURNS, WORDS))
    for document in (
        build_assemblyai(utterances=turns, words=[]),
        build_assemblyai(utterances=None, words=words),
        {"sentences": turns, "id": "1", "confidence": 0.9, "audio_duration": 5},
    ):
        assert read_turns(document) == build_expected("AB")
    multichannel = build_assemblyai(utterances=build_assemblyai_entries(TURNS, "12", "12"))
    assert read_turns(multichannel) == build_expected("12", (1, 2))


def test_utterances_of_another_program_are_not_milliseconds():
    document = {"utterances": [{"start": 1, "end": 3, "text": "Hi", "speaker": "A"}]}
    assert read_turns(document) == [(1, 3, "Hi", "A", None)]


@pytest.mark.parametrize("seed", range(5))
def test_grouping_keeps_every_word_with_its_speaker_and_bounds_the_length(seed):
    generator, words, end, speaker = random.Random(seed), [], 0.0, 0
    for index in range(500):
        start = end + generator.choices([0.0, 0.25, 2.0], [80, 19, 1])[0]
        end, speaker = start + 0.5, speaker ^ (generator.random() < 0.01)
        words.append((start, end, f"w{index}" + "." * (generator.random() < 0.02), speaker))
    turns = read_turns(build_deepgram(words))
    actual = [(word, int(speaker)) for _, _, text, speaker, _ in turns for word in text.split()]
    assert actual == [word[2:] for word in words]
    assert all(end - start < 21 for start, end, *_ in turns) and len(turns) < 60
    assert all(left[1] <= right[0] for left, right in pairwise(turns))


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"TranscriptionJob": {}}, "download the file at its TranscriptFileUri"),
        ({"err_code": "Bad Request", "err_msg": "corrupt data"}, "failed with 'corrupt data'"),
        (build_assemblyai(status="error", error="no audio"), "failed with 'no audio'"),
        (build_assemblyai(status="processing", words=None), "status is processing"),
        ({"results": {"channels": [{}]}}, "transcript of Deepgram: it has no 'alternatives'"),
        (build_aws(items=[3]), "transcript of AWS Transcribe: a field is invalid"),
    ],
)
def test_document_without_a_transcript_names_the_cause(document, message):
    with pytest.raises(CorpusError, match=message):
        read_turns(document)


def test_silent_recording_has_no_segments_and_an_invalid_utterance_fails_alone():
    assert read_turns(build_aws(items=[], audio_segments=[])) == []
    turns = build_assemblyai_entries(TURNS, "AB")
    turns[1]["end"] = None
    Path("call.json").write_text(json.dumps(build_assemblyai(utterances=turns)))
    results = read_segments("call.json", "call.wav")
    assert [result.status for result in results] == ["ok", "error", "ok"]
    assert "call.json, utterance 2" in str(results[1].error)


def test_predict_pairs_gzipped_transcripts_by_name_and_reads_the_stated_channel():
    signal = read_audio()
    write_audio(Path("calls/a.wav"), np.stack([np.zeros_like(signal), signal], axis=1))
    end = len(signal) / SAMPLE_RATE
    document = build_deepgram([(0, end, "Left", None)], [(0, end, "Right", None)])
    Path("transcripts").mkdir()
    Path("transcripts/a.json.gz").write_bytes(gzip.compress(json.dumps(document).encode()))
    model = emocnn.load("is09")
    left, right = model.predict("calls", segments="transcripts")
    assert (left.status, right.status) == ("no_speech", "ok")
    assert (right.speaker, right.text) == ("2", "Right")
    (expected,) = model.predict(SAMPLE_PATH)
    assert right.probabilities == pytest.approx(expected.probabilities, abs=0.02)
