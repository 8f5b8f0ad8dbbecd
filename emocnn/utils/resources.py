"""Directories of the data files that are installed with emocnn and its dependencies."""

import importlib.util
from pathlib import Path


def get_built_in_directory() -> Path:
    """Return the directory of the built-in models, in a wheel or in a source checkout."""
    package_directory = Path(__file__).parent.parent
    packaged = package_directory / "builtin"
    return packaged if packaged.is_dir() else package_directory.parent / "models" / "builtin"


def get_package_directory(name: str) -> Path:
    """Return the directory of the installed package ``name`` without importing it."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return Path(spec.origin).parent
