"""Removing the duplicates of test clips from a training set."""

import shutil
from pathlib import Path

import emocnn
from emocnn.callbacks import NULL_OBSERVER, CollectingObserver


def test_test_row_without_audio_still_excludes_its_training_duplicate(toy_corpus):
    files = [Path(shutil.copy(file, ".")) for file in sorted(toy_corpus.glob("*.wav"))[1:36:3]]
    test_file = Path(shutil.copy(files[0], "test.wav"))
    rows = [f"{file},{file.stem.split('_')[2]},train" for file in files]
    Path("manifest.csv").write_text("\n".join(["file,label,split", *rows, "test.wav,low,test"]))
    emocnn.extract("manifest.csv", "feats.npy")
    test_file.unlink()
    observer = CollectingObserver(NULL_OBSERVER)
    emocnn.train("feats.npy", arch="linear", observer=observer, jobs=1)
    assert any(f"1 duplicate of test clips: {files[0]}" in text for text in observer.messages)
