"""The training hyperparameters of each architecture. They do not depend on the corpus."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

from emocnn.config import TrainingConfig
from emocnn.errors import UsageError
from emocnn.features.base import FeatureFamily, FeatureSet
from emocnn.nets.registry import ARCHITECTURES, InputKind

_MIN_STEP_COUNT = 300
# The fields of TrainingConfig that only gradient descent uses, with their valid ranges.
_OVERRIDE_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "learning_rate": ("above 0 and at most 1", lambda value: 0 < value <= 1),
    "weight_decay": ("finite and at least 0", lambda value: 0 <= value < math.inf),
    "dropout": ("at least 0 and below 1", lambda value: 0 <= value < 1),
}

# The views of a clip: the original, and its augmentations. Costlier features get fewer.
VIEW_COUNTS: dict[FeatureFamily, int] = {"is09": 8, "descriptors": 4, "embeddings": 4}


@dataclass(frozen=True)
class Recipe:
    """How one network is fitted.

    Attributes:
        hyperparameters: The keywords of the network's module.
        base_epochs: The epoch count for 1,000 clips. It scales with 1 / sqrt(clip count).
        epochs: A fixed epoch count, which overrides ``base_epochs``.
        decay_fraction: The final fraction of epochs, in which the learning rate decays to zero.
            With 0, the epoch with the lowest validation loss is kept.
        fine_tuning_rate_factor: Scales ``learning_rate`` when a model is fine-tuned.
        noise_std: The standard deviation of the Gaussian noise on the scaled inputs.
        is_distilled: Whether the targets come from a kernel teacher instead of the labels.
        min_batch_count: The minimum for each epoch of distillation.
        probe_penalty: The ridge penalty of the DCNN's linear probe.
        solver: ``ridge`` or ``svm``, in place of gradient descent.
        regularization_grid: The ridge penalties or SVM C values that validation selects from.
    """

    architecture: str
    name: str = "tuned"
    scaler: str = "standard"
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    is_augmented: bool = True
    optimizer: str = "muon"
    base_epochs: int = 1
    epochs: int | None = None
    decay_fraction: float = 0.3
    batch_size: int = 32
    learning_rate: float = 3e-3
    fine_tuning_rate_factor: float = 0.3
    weight_decay: float = 0.0
    dropout: float = 0.0
    label_smoothing: float = 0.1
    noise_std: float = 0.0
    has_random_crops: bool = True
    is_distilled: bool = False
    min_batch_count: int = 1
    probe_penalty: float = 0
    solver: str | None = None
    regularization_grid: tuple[float, ...] = ()

    @property
    def input_kind(self) -> InputKind:
        return ARCHITECTURES[self.architecture].input_kind

    def get_epoch_count(self, clip_count: int) -> int:
        scaled_epochs = self.base_epochs * (1000 / max(clip_count, 250)) ** 0.5
        min_epochs = max(5, _MIN_STEP_COUNT / max(1, clip_count / self.batch_size))
        return self.epochs or round(max(min_epochs, scaled_epochs))

    def get_peak_learning_rate(self, *, is_fine_tuning: bool) -> float:
        return self.learning_rate * (self.fine_tuning_rate_factor if is_fine_tuning else 1)

    def get_training_hyperparameters(self, *, is_fine_tuning: bool) -> dict[str, Any] | None:
        """Return the values that checkpoints and reports record, or None with a ``solver``."""
        if self.solver:
            return None
        learning_rate = self.get_peak_learning_rate(is_fine_tuning=is_fine_tuning)
        return {
            "optimizer": self.optimizer,
            "learning_rate": float(f"{learning_rate:.12g}"),  # Without the product's round-off.
            "weight_decay": self.weight_decay,
            "dropout": self.dropout,
            "batch_size": int(self.batch_size),
        }


# The channel count, kernel size, stride and dilation of each layer.
_DESCRIPTOR_STEM = ((64, 5, 2, 1), (64, 3, 2, 1), (64, 3, 1, 2), (64, 3, 1, 4), (128, 1, 1, 1))
_EMBEDDING_STEM = ((128, 1, 1, 1), (128, 3, 1, 1))

_CNN = Recipe(
    "attention",
    scaler="quantile",
    base_epochs=32,
    batch_size=50,
    weight_decay=0.01,
    dropout=0.1,
    noise_std=0.5,
    is_distilled=True,
)
_DCNN = Recipe(
    "dcnn",
    hyperparameters={"stem": _DESCRIPTOR_STEM, "summary": "filters"},
    base_epochs=40,
    weight_decay=0.25,
    dropout=0.4,
    noise_std=0.2,
    probe_penalty=600,
)
_SVM = Recipe("svm", scaler="quantile", solver="svm", regularization_grid=(1, 3, 10))
_LINEAR = Recipe("linear", solver="ridge", regularization_grid=(30, 100, 300, 1e3, 3e3, 1e4))

# A feature family of None is the architecture's default.
_TUNED_RECIPES: dict[tuple[str, FeatureFamily | None], Recipe] = {
    # Its large pooling windows discard position, so it converges slowly.
    ("basic", None): replace(
        _CNN,
        architecture="basic",
        base_epochs=50,
        min_batch_count=30,
        learning_rate=6e-3,
        dropout=0,
    ),
    ("multiscale", None): replace(_CNN, architecture="multiscale"),
    ("attention", None): _CNN,
    ("dcnn", None): _DCNN,
    ("dcnn", "is09"): replace(
        _DCNN, hyperparameters={"stem": _DESCRIPTOR_STEM, "summary": "prosody filters"}
    ),
    ("dcnn", "embeddings"): replace(
        _DCNN,
        hyperparameters={"stem": _EMBEDDING_STEM, "summary": "moments"},
        base_epochs=20,
        learning_rate=2e-3,
        noise_std=0.5,
        probe_penalty=2000,
    ),
    ("svm", None): _SVM,
    ("svm", "embeddings"): replace(_SVM, scaler="standard"),
    ("linear", None): replace(_LINEAR, scaler="quantile"),
    ("linear", "embeddings"): _LINEAR,
}


def _get_paper_recipe(tuned: Recipe) -> Recipe:
    """Return the published recipe: no augmentation, distillation or probe."""
    base = Recipe(tuned.architecture, "paper", is_augmented=False, has_random_crops=False)
    base = replace(base, decay_fraction=0, label_smoothing=0)
    if tuned.solver:  # The standard SVM baseline in the literature has C = 3.
        grid = (3,) if tuned.solver == "svm" else tuned.regularization_grid
        return replace(base, solver=tuned.solver, regularization_grid=grid)
    if tuned.input_kind == "values":
        return replace(base, optimizer="adam", learning_rate=2e-3, batch_size=100, epochs=10)
    return replace(
        base,
        hyperparameters={"stem": tuned.hyperparameters["stem"], "with_moments": False},
        optimizer="adagrad",
        learning_rate=0.02,
        weight_decay=1e-4,
        dropout=0.5,
        base_epochs=20,
    )


def get_recipe(architecture: str, feature_set: FeatureSet, config: TrainingConfig) -> Recipe:
    """Return the recipe with ``config``'s overrides. Incompatible features are a UsageError."""
    if ARCHITECTURES[architecture].needs_grid and feature_set.family != "is09":
        others = ", ".join(name for name, spec in ARCHITECTURES.items() if not spec.needs_grid)
        raise UsageError(
            f"{architecture} needs the IS09 feature grid; "
            f"with --features {feature_set.name}, use --arch {others}"
        )
    default = _TUNED_RECIPES[architecture, None]
    recipe = _TUNED_RECIPES.get((architecture, feature_set.family), default)
    recipe = _get_paper_recipe(recipe) if config.recipe == "paper" else recipe
    epochs, batch_size = config.epochs or recipe.epochs, config.batch_size or recipe.batch_size
    if config.learning_rate is not None:
        recipe = replace(recipe, fine_tuning_rate_factor=1)
    return replace(recipe, epochs=epochs, batch_size=batch_size, **_get_overrides(config))


def validate_overrides(architectures: Sequence[str], config: TrainingConfig) -> None:
    """Raise UsageError if an override is out of range, or none of ``architectures`` uses it."""
    flags = ", ".join(map(_format_flag, _get_overrides(config)))
    if flags and architectures and all(_TUNED_RECIPES[a, None].solver for a in architectures):
        names = " or ".join(architectures)
        raise UsageError(f"gradient descent does not train {names}; omit {flags}, or change --arch")


def describe_hyperparameters(values: Mapping[str, Any]) -> str:
    """Format ``get_training_hyperparameters``, as in "optimizer adam, learning rate 0.002"."""
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in values.items())


def _get_overrides(config: TrainingConfig) -> dict[str, Any]:
    overrides = {}
    for name, (valid_range, is_valid) in _OVERRIDE_RANGES.items():
        if (value := getattr(config, name)) is None:
            continue
        if not (isinstance(value, Real) and is_valid(float(value))):
            raise UsageError(f"{_format_flag(name)} must be {valid_range}, not {value!r}")
        overrides[name] = float(value)
    return overrides


def _format_flag(field_name: str) -> str:
    return f"--{field_name.replace('_', '-')}"
