"""One run of ``predict``: validate the outputs, consume ``Model.stream``, and write them."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path

from emocnn.api.predict import list_input_files
from emocnn.cli.console import STDOUT_NAME, ConsoleObserver, print_wrapped, supports_color
from emocnn.cli.prediction_table import PredictionTable, format_summaries
from emocnn.config import PredictionConfig
from emocnn.data.output_paths import is_recognized, validate_outputs
from emocnn.data.types import ClipResult
from emocnn.errors import UsageError
from emocnn.inference.model import Model
from emocnn.inference.results import ClipLogits, Prediction, SummaryAccumulator
from emocnn.reports.display import describe_mixed_speakers, format_prediction
from emocnn.reports.readers import is_results_file, is_summary_file
from emocnn.reports.summary import validate_summary_suffix, write_summary_table
from emocnn.reports.writers import FORMATTERS, TABLE_HEADER, ResultSchema, convert_to_parquet
from emocnn.utils.atomic_io import get_partial_path, is_device, label_os_errors, stream_text
from emocnn.utils.tensors import Floats
from emocnn.utils.text import escape_control_characters

type _Results = Iterable[ClipResult[ClipLogits]]


@dataclass(frozen=True)
class OutputConfig:
    """The outputs of ``predict``. Without ``results``, predictions go to standard output."""

    format: str
    results: Path | None
    summary: Path | None
    plot: Path | None
    report: Path | None
    report_audio: bool
    overwrite: bool
    resume: bool

    def __post_init__(self) -> None:
        if self.summary:
            validate_summary_suffix(self.summary)
        if self.report:
            from emocnn.reports.review import validate_review_suffix

            validate_review_suffix(self.report)
        if self.resume and not self.journal:
            raise UsageError(
                "--resume needs -o FILE, and does not apply to the plot, subtitles or labels of "
                "one recording"
            )

    @property
    def is_annotation_format(self) -> bool:
        """Whether the format annotates a single recording, and so has no rows for failures."""
        return self.format in ("audacity", "vtt", "srt", "textgrid")

    @property
    def journal(self) -> Path | None:
        """The file that stores the run's progress for a later ``--resume``."""
        if not self.results or is_device(self.results) or self.plot or self.is_annotation_format:
            return None
        return self.results.with_name(f"{self.results.name}.resume")


class PredictionRun:
    """The constructor loads the clips and validates the outputs, before any inference."""

    def __init__(
        self,
        model: Model,
        inputs: list[str],
        sample_rate: int | None,
        config: PredictionConfig,
        rank_by: str | None,
        outputs: OutputConfig,
        observer: ConsoleObserver,
    ) -> None:
        self._model, self._outputs, self._observer = model, outputs, observer
        self._postprocessor = postprocessor = model.create_postprocessor(config)
        self._rank_by, self._ranking = rank_by, postprocessor.create_ranking(rank_by)
        self._ranking.validate_threshold(config.threshold)
        self._loaded = model.load_clips(inputs, config, sample_rate)
        self._clips, self._sample_rate = self._loaded.clips, sample_rate
        if outputs.plot or outputs.is_annotation_format:
            self._validate_single_recording()
            if not any(clip.segment.has_times for clip in self._clips):
                config = replace(config, timeline=True)
        self._config = replace(config, resume=outputs.journal, restart=not outputs.resume)
        self._schema = ResultSchema.from_clips(self._clips, postprocessor, config)
        if outputs.results or outputs.summary or outputs.plot or outputs.report:
            self._validate_paths(inputs)
        self._is_filtered = bool(config.top) or config.threshold is not None
        self._has_success = False
        self._listed_files: set[str] = set()  # Collected only if the results are filtered.
        self._summaries = SummaryAccumulator()
        self._predictions: list[Prediction] = []  # Collected only for --plot and --report.
        self._prior_hints: list[str | None] = []
        self._envelope = None
        if outputs.plot:
            from emocnn.reports.plots import WaveformEnvelope, validate_plot_suffix

            validate_plot_suffix(outputs.plot)
            self._envelope = WaveformEnvelope()

    def write_outputs(self) -> None:
        outputs, journal = self._outputs, self._outputs.journal
        try:
            self._write_results(self._stream_predictions())
            self._print_hints()
            if outputs.summary and self._can_replace(outputs.summary):
                self._write_summary(outputs.summary)
            if outputs.plot and self._envelope and not self._has_only_failures:
                from emocnn.reports.plots import plot_timeline

                segments = [part for item in self._predictions for part in item.get_segments()]
                plot_timeline(segments, self._envelope, self._schema.output_names, outputs.plot)
                self._observer.note(f"Wrote {outputs.plot}")
            if outputs.report and self._can_replace(outputs.report):
                self._write_report(outputs.report)
        except KeyboardInterrupt:
            if journal and journal.exists():
                self._observer.note("Interrupted. To continue, repeat the command with --resume")
            raise
        if journal and not self._has_only_failures:
            journal.unlink(missing_ok=True)

    def _stream_predictions(self) -> Iterator[Prediction]:
        model, outputs = self._model, self._outputs
        self._observer.note(f"Model: {model.name}, on {model.get_backend(self._clips).device}")
        if outputs.resume and outputs.journal and not outputs.journal.exists():
            self._observer.note(f"{outputs.journal} does not exist; starting from the first input")
        # The page reads a file's duration from its header, which a pipe does not allow.
        has_pipe = outputs.report and any(clip.source.is_live for clip in self._clips)
        needs_audio = outputs.plot or has_pipe or outputs.format == "textgrid"
        return model.stream(
            self._loaded,
            self._sample_rate,
            on_audio=self._record_audio if needs_audio else None,
            intercept=self._record_results,
            **vars(self._config),
        )

    def _print_hints(self) -> None:
        config, outputs = self._config, self._outputs
        if len(self._prior_hints) == 1 and (hint := self._prior_hints[0]):
            if outputs.format == "table" and not outputs.results:
                print_wrapped(hint)
            else:
                self._observer.note(hint)
        if config.threshold is not None and self._has_success and not self._listed_files:
            threshold = self._ranking.format_value(config.threshold)
            self._observer.note(f"No result reaches {threshold} {self._ranking.name}")
        is_mixed = config.needs_speakers and not config.diarize
        if is_mixed and (notice := describe_mixed_speakers(self._summaries.get_summaries())):
            self._observer.note(notice)

    def _write_summary(self, path: Path) -> None:
        schema, by = self._schema, self._rank_by
        summaries = self._summaries.get_summaries(by)
        names, headers = schema.output_names, schema.input_columns
        write_summary_table(summaries, path, names, schema.is_regression, by, headers)
        self._observer.note(f"Wrote {path}")

    def _write_report(self, path: Path) -> None:
        from emocnn.reports.review import ReviewConfig, write_page

        sources = {clip.file: clip.source for clip in self._clips}
        with_audio, durations = self._outputs.report_audio, self._schema.durations
        config = ReviewConfig(self._ranking, self._config, with_audio, sources, durations)
        has_audio = write_page(self._predictions, path, config)
        self._observer.note(f"Wrote {path}{', which contains audio' * has_audio}")

    def _validate_single_recording(self) -> None:
        whole_file_count = sum(
            not (clip.segment.has_times or clip.segment.channel or index in self._loaded.errors)
            for index, clip in enumerate(self._clips)
        )
        if (count := max(whole_file_count, len({clip.file for clip in self._clips}))) > 1:
            option = "--plot" if self._outputs.plot else f"--format {self._outputs.format}"
            raise UsageError(f"{option} requires one recording, not {count}")

    def _validate_paths(self, inputs: list[str]) -> None:
        model, outputs = self._model, self._outputs
        columns = self._schema.input_columns.values()
        is_results = partial(
            is_results_file, format=outputs.format, class_names=model.classes, input_columns=columns
        )
        validate_outputs(
            [
                (outputs.results, is_results),
                (outputs.results and get_partial_path(outputs.results), is_results),
                (outputs.journal, "journal"),
                (outputs.summary, partial(is_summary_file, input_columns=columns)),
                (outputs.plot, "plot"),
                (outputs.report, "review"),
            ],
            list_input_files(model, self._clips, self._config, inputs),
            overwrite=outputs.overwrite,
        )
        journal = outputs.journal and _find_nonempty_file(outputs.journal)
        if journal and not is_recognized(journal, "journal"):  # --overwrite has allowed this.
            journal.unlink()

    def _record_audio(self, file: str, block: Floats, elapsed_seconds: float) -> None:
        self._schema.durations[file] = max(elapsed_seconds, self._schema.durations.get(file, 0))
        if self._envelope:
            self._envelope.add_block(block)

    def _record_results(self, results: _Results) -> Iterator[ClipResult[ClipLogits]]:
        """Log failures and collect the summaries, plot data and hints, before ``--top`` applies."""
        config, outputs = self._config, self._outputs
        logs_failures = outputs.is_annotation_format or outputs.results or config.top
        needs_summaries = config.needs_speakers or (
            outputs.format == "table" and self._schema.has_times
        )
        for result in self._track_progress(results):
            prediction = self._postprocessor.to_prediction(result)
            self._observer.has_errors |= prediction.status == "error"
            if prediction.status != "ok" and logs_failures:
                name = prediction.file if prediction.start is None else result.clip.name
                self._observer.note(f"{name}: {prediction.message}")
            self._has_success |= prediction.status == "ok"
            if outputs.plot or outputs.report:
                self._predictions.append(prediction)
            if needs_summaries:
                self._summaries.add(prediction)
            if len(self._clips) == 1 and not config.needs_segmentation:
                self._prior_hints.append(self._describe_prior_effect(result, prediction.label))
            yield result

    def _track_progress(self, results: _Results) -> _Results:
        """Count clips, or recordings if each can have any number of results."""
        config = self._config
        if sys.stdout.isatty() and not (self._outputs.results or config.top):
            return results
        if config.segments or not (config.timeline or config.can_split_channels):
            return self._observer.track(results, "Predicting", len(self._clips))
        file_count = sum(1 for _ in groupby(clip.file for clip in self._clips))
        groups = (group for _, group in groupby(results, lambda result: result.clip.file))
        return chain.from_iterable(self._observer.track(groups, "Predicting", file_count))

    def _describe_prior_effect(
        self, result: ClipResult[ClipLogits], label: str | None
    ) -> str | None:
        """Return a hint if ``label`` is neutral only because of the everyday prior."""
        head = self._model.checkpoint.head
        if head.neutral_index is None or label != head.names[head.neutral_index]:
            return None
        postprocessor = self._model.create_postprocessor(replace(self._config, prior="balanced"))
        if (balanced := postprocessor.to_prediction(result)).label == label:
            return None
        hint = f"With --prior balanced: {format_prediction(balanced)}."
        return f"{hint} The everyday prior favours {label}."

    def _write_results(self, predictions: Iterable[Prediction]) -> None:
        path = self._outputs.results
        if self._is_filtered:
            predictions = map(self._record_listed_file, predictions)
        if path and (existing := _find_nonempty_file(path, get_partial_path(path))):
            leading = []  # An existing file is not touched before the first success.
            for prediction in predictions:
                leading.append(prediction)
                if prediction.outputs:
                    break
            if not self._can_replace(existing):
                return
            predictions = chain(leading, predictions)
        if self._config.top:  # Failures were logged instead.
            predictions = [prediction for prediction in predictions if prediction.status == "ok"]
        is_parquet = self._outputs.format == "parquet"
        convert = partial(convert_to_parquet, self._schema) if is_parquet else None
        with stream_text(path, convert) if path else nullcontext(sys.stdout) as file:
            for text in self._format_results(predictions):
                with label_os_errors(path or STDOUT_NAME):
                    file.write(text)
                    file.flush()
        if path:
            self._observer.note(f"Wrote {path}")

    def _record_listed_file(self, prediction: Prediction) -> Prediction:
        if prediction.outputs:
            self._listed_files.add(prediction.file)
        return prediction

    def _format_results(self, predictions: Iterable[Prediction]) -> Iterator[str]:
        format, path = self._outputs.format, self._outputs.results
        if format == "table":
            if path and not is_device(path):
                yield f"{TABLE_HEADER}\n"
            table = PredictionTable(
                self._clips,
                self._schema,
                self._ranking if self._is_filtered else None,
                speaker_names=self._config.speaker_names or (),
                has_color=not path and supports_color(sys.stdout),
            )
            yield from table.format_predictions(predictions)
            summaries = self._summaries.get_summaries()
            if self._is_filtered:
                summaries = [item for item in summaries if item.file in self._listed_files]
            yield from format_summaries(summaries)
        elif format in ("csv", "tsv") and not path and sys.stdout.isatty():
            for line in FORMATTERS[format](predictions, self._schema):
                yield "\t".join(map(escape_control_characters, line[:-1].split("\t"))) + "\n"
        else:
            yield from FORMATTERS[format](predictions, self._schema)

    @property
    def _has_only_failures(self) -> bool:
        return self._observer.has_errors and not self._has_success

    def _can_replace(self, path: Path) -> bool:
        """Return False, with a log message, if only failures would replace an existing file."""
        if self._has_only_failures and _find_nonempty_file(path):
            self._observer.note(f"Kept {path} unchanged, because no input produced a prediction")
            return False
        return True


def _find_nonempty_file(*paths: Path) -> Path | None:
    files = (path for path in paths if os.path.isfile(path) and not is_device(path))
    return next((path for path in files if path.stat().st_size), None)
