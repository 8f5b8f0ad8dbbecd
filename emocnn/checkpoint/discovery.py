"""Resolution of model names to checkpoint paths."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from emocnn.checkpoint.format import METADATA_KEY
from emocnn.errors import UsageError
from emocnn.utils.atomic_io import PathLike
from emocnn.utils.resources import get_built_in_directory
from emocnn.utils.text import format_list

MODELS_DIRECTORY = Path("models")
CHECKPOINT_SUFFIX = ".safetensors"
DEFAULT_MODEL, WHISPER_MODEL, FALLBACK_MODEL = "default", "whisper", "is09"
BUILT_IN_MODELS = (WHISPER_MODEL, "large", FALLBACK_MODEL)


def find_checkpoint(model: PathLike | None) -> Path | None:
    """Resolve a path or a built-in name; for None, find the newest checkpoint in ./models.

    Returns None for the default model, which depends on whether Whisper is available.
    """
    if model is None:
        return _find_newest_checkpoint()
    if model == DEFAULT_MODEL:
        return None
    if model in BUILT_IN_MODELS:
        return get_built_in_path(str(model))
    if not Path(model).is_file():
        raise UsageError(
            f"model {model} does not exist; pass a {CHECKPOINT_SUFFIX} file or one of "
            f"{', '.join([DEFAULT_MODEL, *BUILT_IN_MODELS])}"
        )
    return Path(model)


def get_built_in_path(name: str) -> Path:
    return get_built_in_directory() / f"{name}{CHECKPOINT_SUFFIX}"


def get_model_name(path: Path) -> str:
    return f"built-in {path.stem}" if path.parent == get_built_in_directory() else str(path)


def find_unused_path(path: Path) -> Path:
    """Return ``path`` or, if it exists, the first unused of NAME-2, NAME-3 and so on."""
    candidate, counter = path, 1
    while candidate.exists(follow_symlinks=False):
        counter += 1
        candidate = path.with_stem(f"{path.stem}-{counter}")
    return candidate


def _find_newest_checkpoint() -> Path | None:
    """Return the checkpoint in ./models that was trained last, preferring finished ones."""
    sort_keys: dict[Path, tuple[bool, str]] = {}
    for path in sorted(filter(Path.is_file, MODELS_DIRECTORY.glob(f"[!.]*{CHECKPOINT_SUFFIX}"))):
        try:
            with safe_open(path, "np") as file:
                metadata = file.metadata() or {}
            if METADATA_KEY in metadata:
                provenance = json.loads(metadata[METADATA_KEY])["provenance"]
                is_finished = not provenance.get("interrupted")
                sort_keys[path] = (is_finished, provenance.get("trained_at") or "")
        except SafetensorError, OSError, ValueError, KeyError, TypeError:
            return path  # It may be the newest, so read_checkpoint must report the error.
    is_finished, trained_at = max(sort_keys.values(), default=(False, ""))
    newest = [path for path, key in sort_keys.items() if key == (is_finished, trained_at)]
    if len(newest) > 1 and not trained_at:
        raise UsageError(
            f"{format_list(map(str, newest))} have no training timestamp, so the newest is "
            "unknown; choose one with --model"
        )
    return newest[0] if newest else None
