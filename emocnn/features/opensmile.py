"""openSMILE's feature sets. This is the only module that uses the package's internals.

The public API builds a native instance and a pandas table for each clip. This module pools the
native instances, resets them between clips, and never imports pandas.
"""

import ctypes
import importlib.util
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain, count
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.chunking import WholeClipChunker
from emocnn.config import RuntimeConfig
from emocnn.errors import AudioError, EmocnnError, UsageError
from emocnn.features import is09
from emocnn.features.base import FeatureFamily, Features, FeatureSet
from emocnn.utils.resources import get_package_directory
from emocnn.utils.tensors import Floats

OPENSMILE_TERMS = (
    "openSMILE's research licence: without a commercial licence from audEERING, no commercial "
    "use, and no use in a product, whether free or paid"
)


@dataclass(frozen=True)
class SmileConfig:
    """The config files that define a feature set, and the data memory levels of its outputs."""

    includes: tuple[str, ...]
    functionals: str
    frames: str


SMILE_CONFIGS = {
    "is09": SmileConfig(
        ("is09-13/IS09_emotion_core.lld", "is09-13/IS09_emotion_core.func"),
        functionals="is09_func",
        frames="is09_lld",
    ),
    "egemaps": SmileConfig(
        (
            "gemaps/v01b/GeMAPSv01b_core.lld",
            "egemaps/v02/eGeMAPSv02_core.lld",
            "gemaps/v01b/GeMAPSv01b_core.func",
            "egemaps/v02/eGeMAPSv02_core.func",
        ),
        functionals="gemapsv01b_functionalsF0;gemapsv01b_functionalsLoudness;"
        "egemapsv02_functionalsMeanStddevZ;egemapsv02_functionalsMeanStddevVoiced;"
        "egemapsv02_functionalsMeanUnvoiced;gemapsv01b_temporalSet;egemapsv02_leq",
        frames="egemapsv02_lldsetE_smo;egemapsv02_lldsetF_smo",
    ),
    "compare": SmileConfig(
        ("compare/ComParE_2016_core.lld", "compare/ComParE_2016_core.func"),
        functionals="is13_functionalsA;is13_functionalsB;is13_functionalsNz;is13_functionalsF0;"
        "is13_functionalsLLD;is13_functionalsDelta",
        frames="is13_lld_nzsmo;is13_lldA_smo;is13_lldB_smo",
    ),
}
_SHARED_INCLUDES = {
    "bufferModeConf": "shared/BufferMode",
    "bufferModeRbConf": "shared/BufferModeRb",
    "bufferModeRbLagConf": "shared/BufferModeRbLag",
    "frameModeFunctionalsConf": "shared/FrameModeFunctionals",
}
# openSMILE opens files with fopen, which on Windows takes paths in the ANSI code page.
_PATH_ENCODING = "mbcs" if sys.platform == "win32" else sys.getfilesystemencoding()
# These name writable directories on Windows whose paths do not contain the user's name.
_SHARED_DIRECTORY_VARIABLES = ("PUBLIC", "PROGRAMDATA")
_BUFFER_SECONDS = 12
_REFILL_INTERVAL_FRAMES = 100

_idle_extractors: dict[tuple[str, int], list[_Extractor]] = defaultdict(list)
# openSMILE registers its components and its logger in process-wide state.
_pool_lock = threading.Lock()


class OpenSmileFeatureSet(FeatureSet):
    """Functionals as the values, and compressed low-level descriptors as the frames."""

    licence_terms = (OPENSMILE_TERMS,)
    family: FeatureFamily = "descriptors"
    frame_seconds = 0.01

    def __init__(self, name: str, runtime: RuntimeConfig, sample_rate: int) -> None:
        if runtime.encoder is not None:
            raise UsageError(f"--encoder is for pretrained features; {name} needs no encoder")
        self.name, self.file_chunker = name, WholeClipChunker(sample_rate)

    @property
    def columns(self) -> Sequence[str]:
        return get_functional_names(self.name)

    def compute_features(self, signals: Sequence[Floats], *, with_frames: bool) -> list[Features]:
        rate = self.file_chunker.sample_rate
        outputs = (
            run_opensmile(self.name, signal, sample_rate=rate, with_frames=with_frames)
            for signal in signals
        )
        return [Features(values, self._compress_frames(frames)) for values, frames in outputs]

    def _compress_frames(self, frames: Floats) -> Floats:
        return np.asarray(np.arcsinh(frames))  # The descriptors span many orders of magnitude.


class Is09FeatureSet(OpenSmileFeatureSet):
    family = "is09"

    @property
    def columns(self) -> Sequence[str]:
        return is09.COLUMNS

    def _compress_frames(self, frames: Floats) -> Floats:
        frames[:, is09.ENERGY_INDEX] = np.log2(frames[:, is09.ENERGY_INDEX] + 1e-4)
        frames[:, is09.PITCH_INDEX] = np.log2(1 + frames[:, is09.PITCH_INDEX] / 50)
        return frames


def run_opensmile(
    name: str, signal: Floats, *, sample_rate: int = SAMPLE_RATE, with_frames: bool = False
) -> tuple[Floats, Floats]:
    """Return a mono signal's functionals, and its (time, width) descriptors if ``with_frames``."""
    with _acquire_extractor(name, sample_rate) as extractor:
        functionals, frames = extractor.process_signal(signal, with_frames)
    if not functionals.size:
        raise AudioError(f"the audio is too short for {name} features")
    return functionals, frames


@cache
def get_functional_names(name: str) -> tuple[str, ...]:
    """Return openSMILE's column names for ``name``, a key of ``SMILE_CONFIGS``."""
    with _acquire_extractor(name, SAMPLE_RATE) as extractor:
        return extractor.get_element_names("functionals")


@contextmanager
def _acquire_extractor(name: str, sample_rate: int) -> Iterator[_Extractor]:
    with _pool_lock:
        pool = _idle_extractors[name, sample_rate]
        extractor = pool.pop() if pool else _Extractor(SMILE_CONFIGS[name], sample_rate)
    yield extractor
    pool.append(extractor)  # Not reached after an exception, which leaves it in an invalid state.


@cache
def _load_binding() -> ModuleType:
    """Load the ctypes binding alone, without the package's ``__init__``."""
    path = get_package_directory("opensmile") / "core" / "lib.py"
    spec = importlib.util.spec_from_file_location("emocnn_smile_binding", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _encode_argument(argument: object) -> bytes:
    return str(argument).encode(_PATH_ENCODING, "surrogateescape")


def _is_encodable(path: object) -> bool:
    try:
        _encode_argument(path)
    except UnicodeEncodeError:
        return False
    return True


@contextmanager
def _provide_encodable_paths(files: Mapping[str, Path]) -> Iterator[dict[str, Path]]:
    """Yield ``files``, or temporary copies of them if openSMILE cannot open their paths."""
    if all(map(_is_encodable, files.values())):
        yield dict(files)
        return
    candidates = [tempfile.gettempdir(), *map(os.environ.get, _SHARED_DIRECTORY_VARIABLES)]
    parent = next((path for path in candidates if path and _is_encodable(path)), None)
    if parent is None:
        raise EmocnnError(
            f"openSMILE cannot open paths outside the system's code page, such as {candidates[0]}; "
            "set TMPDIR to a directory with an ASCII path"
        )
    with tempfile.TemporaryDirectory(prefix="emocnn-", dir=parent) as directory:
        yield {name: shutil.copyfile(file, Path(directory, name)) for name, file in files.items()}


class _Extractor:
    """One native openSMILE instance, for one thread at a time."""

    def __init__(self, config: SmileConfig, sample_rate: int) -> None:
        binding = _load_binding()
        config_directory = get_package_directory("opensmile") / "core" / "config"
        includes = _SHARED_INCLUDES | {f"include{n}": f for n, f in enumerate(config.includes)}
        files = {name: config_directory / f"{file}.conf.inc" for name, file in includes.items()}
        files["main"] = Path(__file__).with_name("opensmile.conf")
        self._sample_rate, self._api = sample_rate, binding.smileapi
        self._smile = binding.OpenSMILE()
        self._handle = self._smile._smileobj = self._api.smile_new()
        weakref.finalize(self, self._smile.free).atexit = False
        with _provide_encodable_paths(files) as paths:
            main_path = paths.pop("main")
            options = {
                "include2": os.devnull,  # Not every set has four files.
                "include3": os.devnull,
                **paths,
                "functionalsLevels": config.functionals,
                "framesLevels": config.frames,
                "sampleRate": sample_rate,
                "bufferSamples": _BUFFER_SECONDS * sample_rate,
            }
            # Not OpenSMILE.initialize, which encodes its paths as ASCII.
            status = self._api.smile_initialize(
                self._handle,
                _encode_argument(main_path),
                len(options),
                binding.c_char_p_arr(list(map(_encode_argument, chain(*options.items())))),
                *(0, 0, 0, None),  # No logging.
            )
        self._smile._check_smile_result(status)
        self._frame_width = self._smile.external_sink_get_num_elements("frames")

    def get_element_names(self, sink: str) -> tuple[str, ...]:
        indices = range(self._smile.external_sink_get_num_elements(sink))
        return tuple(self._smile.external_sink_get_element_name(sink, index) for index in indices)

    def process_signal(self, signal: Floats, with_frames: bool) -> tuple[Floats, Floats]:
        functionals, frames = bytearray(), bytearray()
        offset, frame_counter = self._fill_buffer(signal, 0), count(1)

        def on_frame(vector: bytes) -> None:
            nonlocal offset
            if with_frames:
                frames.extend(vector)
            if offset < len(signal) and next(frame_counter) % _REFILL_INTERVAL_FRAMES == 0:
                offset = self._fill_buffer(signal, offset)

        errors: list[BaseException] = []
        callbacks = [self._register_callback(b"functionals", functionals.extend, errors)]
        if with_frames or offset < len(signal):
            callbacks.append(self._register_callback(b"frames", on_frame, errors))
        self._smile.run()
        if errors:
            raise errors[0]
        self._smile.reset()
        rows = np.frombuffer(frames, np.float32).reshape(-1, self._frame_width)
        return np.frombuffer(functionals, np.float32), rows

    def _fill_buffer(self, signal: Floats, offset: int) -> int:
        """Write ``signal[offset:]`` until the source's buffer is full; return the new offset."""
        while len(block := signal[offset : offset + _BUFFER_SECONDS // 2 * self._sample_rate]):
            # Saturate: a plain cast would wrap +1.0 to -32768.
            pcm = np.clip(block * np.float32(32768), -32768, 32767).astype(np.int16)
            if not self._smile.external_audio_source_write_data("source", pcm.tobytes()):
                return offset
            offset += len(block)
        self._smile.external_audio_source_set_eoi("source")
        return offset

    def _register_callback(
        self, sink: bytes, on_vector: Callable[[bytes], None], errors: list[BaseException]
    ) -> object:
        """Send a sink's vectors to ``on_vector``. The caller must keep the result alive."""

        def handle_data(data: Any, size: int, _: Any) -> int:
            try:
                on_vector(ctypes.string_at(data, 4 * size))
            except BaseException as error:  # It cannot propagate through native code.
                errors.append(error)
                self._smile.abort()
            return 1

        callback = _load_binding().ExternalSinkCallback(handle_data)
        self._api.smile_extsink_set_data_callback(self._handle, sink, callback, None)
        return callback
