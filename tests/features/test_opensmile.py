"""The openSMILE driver compared with the package's public API."""

import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import opensmile
import pytest
import soxr

from emocnn.errors import AudioError
from emocnn.features import opensmile as driver
from emocnn.features.opensmile import get_functional_names, run_opensmile
from tests.helpers import SAMPLE_RATE, read_audio, synthesize_voice

PUBLIC_NAMES = {"is09": "IS09", "egemaps": "eGeMAPSv02", "compare": "ComParE_2016"}


def run_public_api(name, signal, rate, level):
    extractor = opensmile.Smile(
        opensmile.FeatureSet[PUBLIC_NAMES[name]], opensmile.FeatureLevel[level]
    )
    return extractor.process_signal(signal, rate)


@pytest.mark.parametrize("name", PUBLIC_NAMES)
@pytest.mark.parametrize(("seconds", "rate"), [(1.3, SAMPLE_RATE), (1, 44_100), (25, 8_000)])
def test_values_frames_and_names_match_the_public_api(name, seconds, rate):
    signal = np.resize(soxr.resample(read_audio() / 2, SAMPLE_RATE, rate), int(seconds * rate))
    run_opensmile(name, signal[::-1][:rate].copy(), sample_rate=rate)  # Must leave no state.
    values, frames = run_opensmile(name, signal, sample_rate=rate, with_frames=True)
    expected = run_public_api(name, signal, rate, "Functionals")
    assert np.array_equal([values], expected.to_numpy())
    assert np.array_equal(values, run_opensmile(name, signal, sample_rate=rate)[0])
    assert get_functional_names(name) == tuple(expected.columns)
    expected = run_public_api(name, signal, rate, "LowLevelDescriptors")
    assert np.array_equal(frames, expected.to_numpy())
    with driver._acquire_extractor(name, rate) as extractor:
        assert extractor.get_element_names("frames") == tuple(expected.columns)


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_signal_shorter_than_a_frame_is_an_error(name):
    with pytest.raises(AudioError, match="too short"):
        run_opensmile(name, read_audio()[:100])


def test_extractors_are_reused_across_threads(monkeypatch):
    expected = run_opensmile("is09", synthesize_voice(1, 0))[0]
    monkeypatch.setattr(driver, "_Extractor", None)
    for _ in range(3):
        with ThreadPoolExecutor(1) as pool:
            assert np.array_equal(
                pool.submit(run_opensmile, "is09", synthesize_voice(1, 0)).result()[0], expected
            )


def test_exception_in_a_native_callback_propagates():
    class FailingArray(np.ndarray):
        def __getitem__(self, key):
            if key.start > 15 * SAMPLE_RATE:
                raise MemoryError
            return np.asarray(self)[key]

    with pytest.raises(MemoryError):
        run_opensmile("is09", np.resize(read_audio(), 40 * SAMPLE_RATE).view(FailingArray))
    assert run_opensmile("is09", read_audio())[0].shape == (384,)


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_install_path_outside_the_ansi_code_page(name, tmp_path, monkeypatch):
    signal = synthesize_voice(1, 0)
    expected = run_opensmile(name, signal)[0]
    home, public = tmp_path / "用户", tmp_path / "Public"
    shutil.copytree(driver.get_package_directory("opensmile") / "core/config", home / "core/config")
    public.mkdir()
    monkeypatch.setattr(driver, "_PATH_ENCODING", "cp1252")
    monkeypatch.setattr(driver, "get_package_directory", lambda _: home)
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    monkeypatch.setenv("PUBLIC", str(public))
    extractor = driver._Extractor(driver.SMILE_CONFIGS[name], SAMPLE_RATE)
    assert not list(public.iterdir())
    for _ in range(2):  # Resetting must not read the deleted copies again.
        assert np.array_equal(extractor.process_signal(signal, False)[0], expected)


def test_column_names_do_not_import_pandas():
    code = "import sys, emocnn.features.opensmile as d; d.get_functional_names('compare');"
    subprocess.run([sys.executable, "-c", f"{code} assert 'pandas' not in sys.modules"], check=True)
