"""A loaded model: the Python API of ``predict``, ``explain`` and ``export``."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.chunking import SpeechChunker
from emocnn.callbacks import NULL_OBSERVER, Observer
from emocnn.checkpoint import discovery
from emocnn.checkpoint.discovery import FALLBACK_MODEL, WHISPER_MODEL
from emocnn.checkpoint.format import Checkpoint, read_checkpoint
from emocnn.config import Channels, PcmEncoding, PredictionConfig, Prior, RuntimeConfig
from emocnn.data.loader import Input, Inputs
from emocnn.data.types import Clip, ClipResult
from emocnn.errors import OfflineError, UsageError
from emocnn.features.extraction import get_durations
from emocnn.features.recording import AudioCallback
from emocnn.features.scheduling import prefer_cpu_for_small_job, resolve_device
from emocnn.inference.backend import Backend
from emocnn.inference.inputs import (
    batch_inputs,
    get_pcm_format,
    load_enrollment_clips,
    load_prediction_clips,
    load_single_clip,
    parse_stream_rate,
)
from emocnn.inference.journal import Journal
from emocnn.inference.pipeline import (
    LoadedClips,
    SignalCallback,
    enroll_speakers,
    read_utterance,
    run_pipeline,
)
from emocnn.inference.ranking import select_predictions
from emocnn.inference.results import ClipLogits, Postprocessor, Prediction
from emocnn.inference.stream import Stream
from emocnn.utils.atomic_io import PathLike
from emocnn.utils.device import Device
from emocnn.utils.options import build_configs
from emocnn.utils.tensors import collate_batch

if TYPE_CHECKING:
    from emocnn.explain.occlusion import Explanation

type _Results = Iterable[ClipResult[ClipLogits]]


def load(
    model: PathLike | None = None,
    *,
    device: Device = "auto",
    encoder: PathLike | None = None,
    observer: Observer = NULL_OBSERVER,
    fallback: bool = True,
) -> Model:
    """Load a checkpoint.

    Args:
        model: A path, or a built-in model: ``whisper``, which is also ``default``; ``large``, the
            most accurate, whose encoder is a 1.6 GB download; or ``is09``. With None, the newest
            checkpoint in ./models, else ``default``.
        encoder: A directory with the encoder's weights, to use instead of Hugging Face.
        fallback: Whether ``default`` becomes ``is09``, with a warning, if Whisper's encoder is
            not cached and there is no network. With False, no encoder is loaded before first use.
    """
    runtime = RuntimeConfig(device, encoder=encoder, observer=observer)
    return open_model(model, runtime, fallback=fallback)


def open_model(model: PathLike | None, runtime: RuntimeConfig, *, fallback: bool = True) -> Model:
    """Load a checkpoint like ``load``, with an existing ``runtime``."""
    if path := discovery.find_checkpoint(model):
        return Model(read_checkpoint(path), path, runtime)
    default_model = open_model(WHISPER_MODEL, runtime)
    try:
        if fallback:
            default_model.get_backend()
    except OfflineError as error:
        checkpoint = read_checkpoint(path := discovery.get_built_in_path(FALLBACK_MODEL))
        message = (
            f"using the less accurate {FALLBACK_MODEL} model, because {error}. "
            f"Its licence: {'; '.join(checkpoint.licence_terms)}"
        )
        if runtime.observer is NULL_OBSERVER:  # The licence must not change silently.
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        runtime.observer.note(f"Warning: {message}")
        return Model(checkpoint, path, runtime, is_fallback=True)
    return default_model


class Model:
    """A checkpoint that is ready for inference. It is thread-safe and picklable."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        path: Path,
        runtime: RuntimeConfig | None = None,
        is_fallback: bool = False,
    ) -> None:
        self.checkpoint, self.path, self._runtime = checkpoint, path, runtime or RuntimeConfig()
        self._is_fallback = is_fallback
        self._backends: dict[str, Backend] = {}
        self._backend_lock = threading.Lock()
        if self._runtime.device != "auto":
            resolve_device(self._runtime)  # Fails early if the device is unavailable.

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.checkpoint, self.path, self._runtime, self._is_fallback)

    def __repr__(self) -> str:
        return f"<emocnn.Model {self.name}: {', '.join(self.classes)}>"

    @cached_property
    def name(self) -> str:
        return discovery.get_model_name(self.path)

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, or the rating names of a regression model."""
        return self.checkpoint.head.names

    @cached_property
    def device(self) -> str:
        """The device that a large job runs on."""
        return resolve_device(self._runtime).device

    def predict(
        self,
        inputs: Inputs,
        sample_rate: int | None = None,
        *,
        summary: PathLike | None = None,
        overwrite: bool = False,
        **options: Any,
    ) -> list[Prediction]:
        """Return a prediction for each clip, or for each of its utterances or segments, in order.

        An invalid clip gives a prediction with ``status="error"``. With ``top``, the predictions
        are ranked, and any errors follow them.

        Args:
            inputs: One or more files, directories, manifests, arrays or encoded recordings.
            sample_rate: That of the arrays and of ``pcm`` audio, in Hz.
            summary: Also write this CSV or TSV file, with a row for each speaker of each recording.
            overwrite: Replace ``summary`` even if it is not an earlier summary.
            options: The fields of ``PredictionConfig``.
        """
        if summary is None:
            return list(self.stream(inputs, sample_rate, **options))
        from emocnn.api.predict import predict_with_summary

        return predict_with_summary(self, inputs, sample_rate, Path(summary), overwrite, options)

    def stream(
        self,
        inputs: Inputs | LoadedClips,
        sample_rate: int | None = None,
        *,
        on_audio: AudioCallback | None = None,
        intercept: Callable[[_Results], _Results] = iter,
        **options: Any,
    ) -> Iterator[Prediction]:
        """Yield the results of ``predict`` as they become ready.

        Args:
            inputs: As for ``predict``, or the return value of ``load_clips``.
            on_audio: Receives the file, each decoded mono block and the seconds decoded so far.
            intercept: Wraps the iterator of logits, before postprocessing and ranking.
        """
        (config,) = build_configs("predict", options, PredictionConfig)
        postprocessor = self.create_postprocessor(config)
        ranking = postprocessor.create_ranking(config.by)
        batches = self._load_batches(inputs, config, sample_rate)
        loaded = next(batches)  # Invalid inputs and options raise before the iteration starts.
        predict = partial(self.predict_logits, config=config, on_audio=on_audio)
        if config.resume is None:
            results: _Results = chain(predict(loaded), chain.from_iterable(map(predict, batches)))
        else:
            journal = Journal(config, self.path, load_enrollment_clips(config), sample_rate)
            observer, by_speaker = self._runtime.observer, bool(self.checkpoint.speaker_normalizer)
            results = journal.resume(loaded, predict, observer, by_speaker=by_speaker)
        predictions = map(postprocessor.to_prediction, intercept(results))
        return select_predictions(predictions, ranking, config.top, config.threshold)

    def open_stream(
        self,
        sample_rate: int,
        *,
        prior: Prior | None = None,
        classes: Sequence[str] | None = None,
        channels: Channels | None = None,
        pcm: PcmEncoding | None = None,
        pcm_channels: int | None = None,
        one_speaker: bool = False,
        diarize: bool = False,
        speaker_names: Sequence[str] | None = None,
        name: str = "stream",
    ) -> Stream:
        """Return a ``Stream``, which predicts the timeline of audio that is pushed in chunks.

        The keywords are those of ``predict``. All streams share this model's weights.

        Args:
            sample_rate: That of the chunks, in Hz.
            channels: ``auto``, ``mix``, ``split`` or the one channel to read. It is not a count.
            pcm: The encoding of chunks that are bytes, with ``pcm_channels`` interleaved channels.
            name: The ``file`` of each prediction.
        """
        config = PredictionConfig(
            prior,
            classes,
            timeline=True,
            channels=channels,
            pcm=pcm,
            pcm_channels=pcm_channels,
            one_speaker=one_speaker,
            diarize=diarize,
            speaker_names=speaker_names,
        )
        self._validate_segmentation("open_stream")
        rate, postprocessor = parse_stream_rate(sample_rate), self.create_postprocessor(config)
        pcm_format = get_pcm_format(config, rate)
        return Stream(self.get_backend(), postprocessor, config, rate, pcm_format, name)

    def load_clips(
        self, inputs: Inputs, config: PredictionConfig, sample_rate: int | None = None
    ) -> LoadedClips:
        """List the clips of ``inputs`` or their segments, without decoding them."""
        observer, is_normalized = self._runtime.observer, bool(self.checkpoint.speaker_normalizer)
        return load_prediction_clips(
            inputs, config, sample_rate, observer, is_speaker_normalized=is_normalized
        )

    def get_backend(self, clips: Sequence[Clip] = ()) -> Backend:
        """Return the backend for a job of ``clips``. Its first use loads the encoder."""
        runtime = prefer_cpu_for_small_job(self._runtime, clips, self.checkpoint.feature_set_name)
        runtime = resolve_device(runtime)
        with self._backend_lock:
            if runtime.device not in self._backends:
                self._backends[runtime.device] = Backend(self.checkpoint, runtime)
        return self._backends[runtime.device]

    def create_postprocessor(self, config: PredictionConfig) -> Postprocessor:
        return Postprocessor(self.checkpoint.head, config, self.name)

    def predict_logits(
        self,
        loaded: LoadedClips,
        config: PredictionConfig,
        *,
        on_audio: AudioCallback | None = None,
        inspect_signal: SignalCallback | None = None,
    ) -> Iterator[ClipResult[ClipLogits]]:
        """Yield the logits of each clip, channel or utterance in order, without a prior.

        Args:
            inspect_signal: Computes ``ClipLogits.inspection`` from a clip and its decoded signal.
                It may run in a worker process.

        Raises:
            UsageError: The model does not support an option of ``config``.
        """
        if config.needs_segmentation or config.diarize:
            self._validate_segmentation("a timeline" if config.timeline else "--diarize")
        if config.channels in ("auto", "split") and config.segments is None:
            self._reject_speaker_normalization("split channels")
        if config.baseline is None:
            backend = self.get_backend(loaded.clips)
            return run_pipeline(backend, loaded, config, on_audio, inspect_signal)
        self._validate_enrollment()
        backend = self.get_backend(loaded.clips).with_enrollment_head
        results = run_pipeline(backend, loaded, config, on_audio, inspect_signal)
        pcm = loaded.clips[0].source.pcm if loaded.clips else None
        enrollment_clips, observer = load_enrollment_clips(config, pcm), self._runtime.observer
        return enroll_speakers(backend, results, loaded.clips, enrollment_clips, config, observer)

    def explain(
        self,
        clip: Input,
        sample_rate: int | None = None,
        *,
        prior: Prior | None = None,
        classes: Sequence[str] | None = None,
    ) -> "Explanation":  # noqa: UP037 (inspect.signature evaluates it)
        """Attribute the label of one utterance to its prosody, time segments and features.

        Raises:
            AudioError: ``clip`` is unreadable, longer than 30 s or without speech.
        """
        from emocnn.explain.occlusion import explain_clip

        self._reject_speaker_normalization("explain")
        self.checkpoint.head.require_classes("explain")
        postprocessor = self.create_postprocessor(PredictionConfig(prior, classes))
        balanced = self.create_postprocessor(PredictionConfig("balanced", classes))
        loaded, backend = load_single_clip(clip, sample_rate), self.get_backend()
        return explain_clip(backend, postprocessor, balanced, *read_utterance(backend, loaded))

    def inputs(self, clip: Input, sample_rate: int | None = None) -> dict[str, np.ndarray]:
        """Return the inputs of the exported ONNX graph for one utterance."""
        loaded, backend = load_single_clip(clip, sample_rate), self.get_backend()
        *_, chunks = read_utterance(backend, loaded)
        batch = collate_batch(backend.get_inputs(chunks))
        is_chunked = isinstance(self.checkpoint.chunker, SpeechChunker)
        return batch | {"seconds": get_durations(chunks)[None]} if is_chunked else batch

    def export(
        self,
        output: PathLike,
        *,
        input: Literal["features", "audio"] = "features",
        prior: Prior | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write an ONNX graph that includes input scaling, calibration, prior and class names.

        Args:
            input: What the graph reads: ``features``, or ``audio``, one 16 kHz utterance, for a
                Whisper model.
            overwrite: Replace ``output`` even if ``export`` did not write it.
        """
        from emocnn.checkpoint.onnx import validate_onnx_output, write_onnx

        if self._is_fallback:
            raise UsageError(
                f"default fell back to {FALLBACK_MODEL}, which has another licence; "
                f"load {WHISPER_MODEL!r} or {FALLBACK_MODEL!r} by name to export it"
            )
        self._reject_speaker_normalization("export")
        validate_onnx_output(Path(output), self.path, overwrite=overwrite)
        write_onnx(self.checkpoint, Path(output), prior, input, self._runtime)

    def _load_batches(
        self, inputs: Inputs | LoadedClips, config: PredictionConfig, sample_rate: int | None
    ) -> Iterator[LoadedClips]:
        """Return the clips in one batch, or in several if each result depends only on its clip."""
        if isinstance(inputs, LoadedClips):
            return iter([inputs])
        options = config.speakers, config.pattern, config.segments, config.baseline, config.resume
        is_one_batch = self.checkpoint.speaker_normalizer or any(x is not None for x in options)
        batches = [inputs] if is_one_batch else batch_inputs(inputs, config, sample_rate)
        return (self.load_clips(batch, config, sample_rate) for batch in batches)

    def _validate_segmentation(self, operation: str) -> None:
        self._reject_speaker_normalization(operation)
        if (sample_rate := self.checkpoint.chunker.sample_rate) != SAMPLE_RATE:
            raise UsageError(
                f"{self.name} reads whole clips at {sample_rate:,} Hz; "
                f"for {operation}, train it from the audio"
            )

    def _validate_enrollment(self) -> None:
        self._reject_speaker_normalization("--baseline")
        if self.checkpoint.with_enrollment_head().head.neutral_logits is None:
            raise UsageError(
                f"{self.name} has no logits of neutral speech, which --baseline needs; "
                "use a built-in model, or retrain it with a class called neutral"
            )

    def _reject_speaker_normalization(self, operation: str) -> None:
        if self.checkpoint.speaker_normalizer:
            raise UsageError(
                f"{self.name} uses speaker normalization, which needs many clips of each speaker; "
                f"for {operation}, use a model trained without --speaker-norm"
            )
