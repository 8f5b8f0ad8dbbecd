"""``emocnn info``"""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import emocnn
from emocnn.cli.console import ConsoleObserver, print_wrapped
from emocnn.cli.options import MODEL_HELP, add_options, format_examples
from emocnn.config import RuntimeConfig
from emocnn.utils.device import describe_device
from emocnn.utils.resources import get_built_in_directory
from emocnn.utils.text import format_count, format_list

if TYPE_CHECKING:
    from emocnn.checkpoint.format import Checkpoint

EXAMPLES = format_examples("info", "info whisper", "info models/attention.safetensors")

_USAGE_NOTICE = (
    "A label tells how speech sounds, not what someone feels. The EU AI Act, Article 5(1)(f), bans "
    "emotion inference at work and in education, medical and safety uses aside."
)


@add_options(RuntimeConfig, "device")
def run_command(
    model: Annotated[str | None, Argument(metavar="MODEL", help=MODEL_HELP)] = None, **options: Any
) -> None:
    """Show a model's metadata and licence, and the device in use."""
    from emocnn.features.whisper_weights import WHISPER_VARIANTS
    from emocnn.training.recipes import describe_hyperparameters

    with ConsoleObserver() as observer:
        loaded = emocnn.load(model, observer=observer, fallback=False, **options)
    checkpoint, provenance = loaded.checkpoint, loaded.checkpoint.provenance
    head, chunker, digest = checkpoint.head, checkpoint.chunker, checkpoint.encoder_digest
    normalizer, timestamp = checkpoint.speaker_normalizer, provenance.trained_at
    speaker_count = len(provenance.speakers)
    speakers = format_count(speaker_count, "speaker ID") if speaker_count else "no speaker IDs"
    clips = format_count(head.count_clips(provenance.clip_counts), "clip")
    inputs = f" from {format_list(provenance.input_names, 6)}" if provenance.input_names else ""
    parameters = format_count(checkpoint.parameter_count, "parameter")
    variant = WHISPER_VARIANTS.get(checkpoint.feature_set_name)
    built_in_directory = get_built_in_directory()
    rows = {
        "Model": loaded.name + ", training was interrupted" * provenance.is_interrupted,
        "Network": f"{checkpoint.architecture}, {parameters}, {provenance.recipe} recipe",
        "Training": describe_hyperparameters(provenance.hyperparameters or {}),
        head.target_name.capitalize(): ", ".join(head.names),
        "Prior": head.prior,
        "Features": checkpoint.feature_set_name + f", weights {digest}" * bool(digest),
        "Encoder": variant and f"{variant.model.repository}, licence {variant.model.licence}",
        "Audio": f"{chunker.sample_rate / 1000:g} kHz mono, {chunker.description}",
        "Speakers": normalizer and f"normalized ({normalizer.method})",
        "Trained on": f"{clips}{inputs}, with {speakers}",
        "Trained at": timestamp and timestamp[:19].replace("T", " ") + " UTC",
        "Base model": provenance.base_model,
        "Validation": describe_validation(checkpoint),
        "Made by": f"emocnn {provenance.emocnn_version}, seed {provenance.seed}",
        "Device": describe_device(loaded.device),
        "Licence": checkpoint.licence_text,
        "Model card": loaded.path.parent == built_in_directory
        and str(built_in_directory / "README.md"),
        "Use": _USAGE_NOTICE,
    }
    for name, value in rows.items():
        print_wrapped(value or "", name, 12)


def describe_validation(checkpoint: Checkpoint) -> str:
    """Return text such as "UAR 61.2% on 2 held-out speakers at epoch 9"."""
    provenance, head = checkpoint.provenance, checkpoint.head
    validation_set = {
        "speakers": format_count(len(provenance.validation_speakers), "held-out speaker"),
        "dev": "the dev split",
        "clips": "held-out clips (possible speaker leakage)",
        "heard": "speakers that the base model may have been trained on (possible leakage)",
    }[provenance.validated_on]
    metric = f"{head.metric_name} {head.format_metric(provenance.validation_score)}"
    normalization = " with speaker normalization" if checkpoint.speaker_normalizer else ""
    epoch = f" at epoch {provenance.validated_epoch}" if provenance.validated_epoch else ""
    decay_epochs = format_count(provenance.decay_epoch_count, "epoch")
    refit = f"; the last {decay_epochs} used all the clips" if provenance.decay_epoch_count else ""
    return f"{metric} on {validation_set}{normalization}{epoch}{refit}"
