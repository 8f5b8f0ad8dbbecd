"""A resumed job yields the results of an uninterrupted one, without repeating finished clips."""

import os
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from emocnn import Model, UsageError
from tests.helpers import SAMPLE_RATE, synthesize_voice, write_audio
from tests.inference.helpers import VOICES, build_conversation, write_csv

JOURNAL = Path("job.resume")


@pytest.fixture
def files():
    voices = [synthesize_voice(1 + index / 10, index) for index in range(4)]
    return [str(write_audio(Path(f"{index}.wav"), voice)) for index, voice in enumerate(voices)]


@pytest.fixture
def predicted_files(monkeypatch):
    """The files of the most recent call of ``Model.predict_logits``."""
    files, predict_logits = [], Model.predict_logits

    def record_files(self, loaded, *arguments, **options):
        files[:] = [clip.file for clip in loaded.clips]
        return predict_logits(self, loaded, *arguments, **options)

    monkeypatch.setattr(Model, "predict_logits", record_files)
    return files


def interrupt_after(result_count, model, inputs, **options):
    list(islice(model.stream(inputs, resume=JOURNAL, **options), result_count))


@pytest.mark.parametrize("options", [{}, {"timeline": True}, {"separate_speakers": True}])
def test_resumed_results_equal_uninterrupted_results(options, files, is09_model, predicted_files):
    write_audio(Path("call.wav"), build_conversation(VOICES, gap_seconds=0.6)[0])
    write_audio(Path("silent.wav"), np.zeros(SAMPLE_RATE))
    inputs = ["call.wav", "missing.wav", "silent.wav", *files[:2]]
    expected = is09_model.predict(inputs, **options)
    interrupt_after(len(expected), is09_model, inputs, **options)
    resumed = is09_model.predict(inputs, resume=JOURNAL, jobs=1, **options)
    assert resumed == expected and resumed[0].utterances == expected[0].utterances
    assert predicted_files == ["missing.wav", files[1]]


def test_modified_and_new_files_are_predicted(files, is09_model, predicted_files):
    is09_model.predict(files[1:], resume=JOURNAL)
    os.replace(write_audio(Path("new.wav"), synthesize_voice(0.8, 9)), files[2])
    resumed = is09_model.predict(files, resume=JOURNAL)
    assert predicted_files == [files[0], files[2]] and resumed == is09_model.predict(files)


def test_recording_with_an_unfinished_segment_is_repeated(files, is09_model, predicted_files):
    rows = [(files[0], 0, 0.5), (files[1], 0, 1), (files[2], 0, 1), (files[0], 0.5, 1)]
    manifest = write_csv("segments.csv", "file,start,end", rows)
    expected = is09_model.predict(manifest)
    interrupt_after(3, is09_model, manifest)
    assert is09_model.predict(manifest, resume=JOURNAL) == expected
    assert predicted_files == [files[0], files[2], files[0]]


@pytest.mark.parametrize("tail", [b"", b"\0" * 99 + b"\n"])
def test_corrupt_tail_is_discarded(tail, files, is09_model, predicted_files):
    expected = is09_model.predict(files, resume=JOURNAL)
    content = JOURNAL.read_bytes()
    JOURNAL.write_bytes(content[:-20] + tail)
    assert is09_model.predict(files, resume=JOURNAL) == expected
    assert predicted_files == files[-1:] and JOURNAL.read_bytes() == content


def test_another_model_option_or_input_is_rejected(files, is09_model, whisper_model):
    interrupt_after(2, is09_model, files[:2])
    content = JOURNAL.read_bytes()
    for model, inputs, options, cause in [
        (whisper_model, files, {}, "settings: model;"),
        (is09_model, files, {"prior": "balanced", "timeline": True}, "prior, timeline;"),
        (is09_model, files[2:], {}, "other inputs"),
    ]:
        with pytest.raises(UsageError, match=cause):
            model.stream(inputs, resume=JOURNAL, **options)
    assert JOURNAL.read_bytes() == content


def test_arrays_are_never_replayed(is09_model):
    first, second = (synthesize_voice(pitch, 0) for pitch in (0.9, 1.4))
    is09_model.predict(first, SAMPLE_RATE, resume=JOURNAL)
    expected = is09_model.predict(second, SAMPLE_RATE)
    assert is09_model.predict(second, SAMPLE_RATE, resume=JOURNAL) == expected


def test_resume_requires_a_journal_path(files, is09_model):
    Path("notes").write_text("a note")
    for resume, cause in [(True, "path of a journal"), ("notes", "did not write")]:
        with pytest.raises(UsageError, match=cause):
            is09_model.predict(files, resume=resume)
    assert Path("notes").read_text() == "a note"
