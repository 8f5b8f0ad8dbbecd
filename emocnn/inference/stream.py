"""Live audio: predictions for a signal that the caller pushes in chunks."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from emocnn.audio import SAMPLE_RATE
from emocnn.audio.live import ChunkParser, LiveDecoder
from emocnn.audio.pcm import PcmFormat
from emocnn.audio.source import AudioSource, Segment
from emocnn.config import PredictionConfig
from emocnn.data.types import Clip
from emocnn.errors import UsageError
from emocnn.features.utterances import Route, Utterance, UtteranceFinder
from emocnn.inference.backend import Backend
from emocnn.inference.pipeline import LoadedClips, run_pipeline
from emocnn.inference.results import Postprocessor, Prediction

_UTTERANCE_CONFIG = PredictionConfig(jobs=1)


class Stream:
    """The state of one live signal, from ``Model.open_stream``. Any thread may call it."""

    def __init__(
        self,
        backend: Backend,
        postprocessor: Postprocessor,
        config: PredictionConfig,
        sample_rate: int,
        pcm: PcmFormat | None,
        name: str,
    ) -> None:
        self._backend, self._postprocessor, self._config = backend, postprocessor, config
        self._sample_rate, self._name, self._mode = sample_rate, name, config.channels or "auto"
        self._parser, self._lock = ChunkParser(pcm, self._mode), threading.Lock()
        # The first chunk determines the channel count.
        self._stages: tuple[LiveDecoder, UtteranceFinder] | None = None
        self._is_closed = False

    def push(self, chunk: Any) -> list[Prediction]:
        """Append audio, and return a prediction for each utterance that it completes.

        Args:
            chunk: An array of any length, of shape (samples,) or (samples, channels); with
                ``pcm``, bytes. The caller may reuse its memory afterwards.

        Raises:
            UsageError: The stream is closed, or ``chunk`` is not audio in the format of the first.
            AudioError: A sample is NaN or infinite. The stream omits the chunk, and stays open.
        """
        with self._lock:
            if self._is_closed:
                raise UsageError("the stream is closed; call open_stream for a new one")
            if not len(samples := self._parser.parse_chunk(chunk)):
                return []
            decoder, finder = self._stages = self._stages or self._create_stages(samples.shape[1])
            utterances = (item for block in decoder.feed(samples) for item in finder.feed(block))
            return list(self._predict_utterances(utterances))

    def close(self) -> list[Prediction]:
        """End the stream, and return the predictions of the remaining audio."""
        with self._lock:
            stages, self._stages, self._is_closed = self._stages, None, True
            if not stages:
                return []
            decoder, finder = stages
            utterances = [item for block in decoder.finish() for item in finder.feed(block)]
            return list(self._predict_utterances([*utterances, *finder.finish()]))

    def _create_stages(self, channel_count: int) -> tuple[LiveDecoder, UtteranceFinder]:
        decoder = LiveDecoder(self._sample_rate, channel_count, self._mode)
        routes = [
            Route(Clip(AudioSource(self._name), Segment(channel=channel)), column + 1)
            for column, channel in enumerate(decoder.channels)
        ]
        return decoder, UtteranceFinder(
            routes, self._config, is_live=True, is_ordered=False, peek_samples=decoder.peek_samples
        )

    def _predict_utterances(self, utterances: Iterable[Utterance]) -> Iterator[Prediction]:
        for _, utterance in utterances:
            assert utterance.value is not None
            clips = LoadedClips([Clip(AudioSource.from_array(utterance.value, SAMPLE_RATE))])
            (result,) = run_pipeline(self._backend, clips, _UTTERANCE_CONFIG)
            if result.status != "no_speech":  # A timeline omits those too.
                result = replace(result, clip=utterance.clip, message=utterance.message)
                yield self._postprocessor.to_prediction(result)
