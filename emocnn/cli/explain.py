"""``emocnn explain``"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import emocnn
from emocnn.cli.console import ConsoleObserver, fit_text, format_bar, print_heading, print_wrapped
from emocnn.cli.options import ModelOption, OverwriteOption, add_options, format_examples
from emocnn.config import PredictionConfig, RuntimeConfig
from emocnn.utils.options import get_single_value

if TYPE_CHECKING:
    from emocnn.explain.occlusion import Explanation

type _EffectRow = tuple[str, str, float]  # Description, detail line, effect in log-odds.

EXAMPLES = format_examples("explain clip.wav", "explain clip.wav --plot why.png")

_MAX_MOMENT_COUNT, _DESCRIPTION_WIDTH, _BAR_WIDTH = 3, 56, 13


@add_options(PredictionConfig, "prior", "classes")
@add_options(RuntimeConfig, "device", "encoder")
def run_command(
    clip: Annotated[
        str, Argument(metavar="CLIP", help="Up to 30 s: a file, or a manifest of one segment.")
    ],
    model: ModelOption = None,
    details: Annotated[
        bool, Option("--details", help="Also list the most influential IS09 features.")
    ] = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Plot the explanation as .png, .svg or .pdf.")
    ] = None,
    overwrite: OverwriteOption = False,
    **options: Any,
) -> None:
    """Explain the label predicted for a clip."""
    from emocnn.data.output_paths import validate_output
    from emocnn.reports.display import format_prediction

    prior, classes = options.pop("prior", None), options.pop("classes", None)
    with ConsoleObserver() as observer:
        loaded = emocnn.load(get_single_value("--model", model), observer=observer, **options)
        if plot:
            from emocnn.reports.explanation_plot import plot_explanation
            from emocnn.reports.plots import validate_plot_suffix

            validate_plot_suffix(plot)
            validate_output(plot, [clip, loaded.path], "plot", overwrite=overwrite)
        observer.note(f"Model: {loaded.name}, on {loaded.get_backend().device}")
        explanation = loaded.explain(clip, prior=prior, classes=classes)
        prediction = explanation.prediction
        position = f" from {prediction.start:.1f} s" if prediction.start else ""
        print_wrapped(f"{prediction.file}{position}: {format_prediction(prediction)}")
        print_wrapped(prediction.message or "")
        _print_reasons(explanation, format_prediction(explanation.balanced))
        if details:
            _print_factors(explanation)
        print("\nEffects are in log-odds: +0.7 doubles the odds of the label.")
        if any(reason.name == "pitch" for reason in explanation.reasons):
            print("Pitch is compared with that of all adults, and not with this speaker's own.")
        if details and not explanation.factors:
            observer.note("--details needs IS09 features; use --model is09")
        if plot:
            plot_explanation(explanation, plot, details=details)
            observer.note(f"Wrote {plot}")


def _print_reasons(explanation: Explanation, balanced_label: str) -> None:
    rows = [(f"{reason.words}.", reason.figures, reason.effect) for reason in explanation.reasons]
    moments = [
        (f"{moment.start:.1f} to {moment.end:.1f} s", "", moment.effect)
        for moment in explanation.moments[:_MAX_MOMENT_COUNT]
    ]
    if explanation.is_prior_relevant:
        detail = f"with --prior balanced: {balanced_label}"
        rows.append((f"{explanation.prior_description}.", detail, explanation.prior_effect))
    rows.sort(key=lambda row: -row[2])
    if not any(reason.effect > 0 for reason in explanation.reasons):
        rows.insert(0, ("Nothing clear in its pitch, loudness, pace or tone.", "", 0))
    max_effect = max(abs(effect) for *_, effect in rows + moments)
    _print_effects("Towards it", [row for row in rows if row[2] >= 0], max_effect)
    _print_effects("Away from it", [row for row in rows[::-1] if row[2] < 0], max_effect)
    _print_effects("The most influential segments", moments, max_effect)


def _print_factors(explanation: Explanation) -> None:
    max_effect = max((abs(factor.effect) for factor in explanation.factors), default=0)
    for title, factors in (
        ("IS09 features towards it", explanation.strongest(8)),
        ("IS09 features away from it", explanation.strongest(5, against=True)),
    ):
        _print_effects(title, [(factor.words, "", factor.effect) for factor in factors], max_effect)


def _print_effects(title: str, rows: Sequence[_EffectRow], max_effect: float) -> None:
    if rows:
        print()
        print_heading(title)
    for description, detail, effect in rows:
        bar = f"{effect:+6.2f} {format_bar(abs(effect) / max_effect, _BAR_WIDTH)}" if effect else ""
        print(f"  {fit_text(description, _DESCRIPTION_WIDTH)} {bar}".rstrip())
        print_wrapped(detail, indent=4)
