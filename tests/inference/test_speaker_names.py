"""``speaker_names`` for channels, diarizers' labels and enrollment."""

import pytest

from emocnn import UsageError
from emocnn.config import PredictionConfig
from emocnn.data.types import Clip
from emocnn.inference.speaker_names import get_speaker_name, number_speakers
from tests.helpers import SAMPLE_PATH, SAMPLE_RATE
from tests.inference.helpers import VOICES, build_conversation, write_csv

NAMES = ["agent", "customer"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["SPEAKER_01", "SPEAKER_00", "SPEAKER_02"], ["customer", "agent", "SPEAKER_02"]),
        (["spk_0", "spk_1"], NAMES),
        (["0", "1", "2"], [*NAMES, "3"]),
        (["2", "1", "3"], ["customer", "agent", "3"]),
        (["A", "B"], NAMES),
        (["1A", "2A", "2B"], [*NAMES, "2B"]),
        (["2-0", "2-1", "1-0"], ["customer", "2-1", "agent"]),
        (["Ann", "Customer", "1042", None], ["Ann", "customer", "1042", None]),
    ],
)
def test_anonymous_labels_are_named_and_other_speakers_are_kept(labels, expected):
    clips = number_speakers([Clip.from_file("a.wav", speaker=label) for label in labels], NAMES)
    assert [get_speaker_name(clip.speaker, NAMES) for clip in clips] == expected


def test_channel_numbers_do_not_count_from_zero_like_the_labels_of_other_recordings():
    rows = [("mono", "0", None), ("mono", "1", None), ("stereo", "1", 1), ("stereo", "2", 2)]
    rows += [("diarized stereo", "0", 2), ("diarized stereo", "1", 1)]
    clips = [Clip.from_file(file, speaker=label, channel=channel) for file, label, channel in rows]
    speakers = [get_speaker_name(clip.speaker, NAMES) for clip in number_speakers(clips, NAMES)]
    assert speakers == NAMES * 3


@pytest.mark.parametrize("names", ["agent,customer", [], ["a", "a"], ["a", ""], [1, 2]])
def test_invalid_names_are_rejected(names):
    with pytest.raises(UsageError, match=r"speaker.names"):
        PredictionConfig(speaker_names=names)


def test_baseline_manifest_can_use_the_names(is09_model):
    samples = build_conversation(VOICES, gap_seconds=0.6)[0]

    def predict_with_baseline(speaker, **options):
        baseline = write_csv("baseline.csv", "file,speaker", [(SAMPLE_PATH, speaker)])
        return is09_model.predict(samples, SAMPLE_RATE, timeline=True, baseline=baseline, **options)

    numbered = predict_with_baseline("2")
    named = predict_with_baseline("customer", speaker_names=NAMES)
    assert [item.speaker for item in named] == [NAMES[int(item.speaker) - 1] for item in numbered]
    assert [item.probabilities for item in named] == [item.probabilities for item in numbered]
