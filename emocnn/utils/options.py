"""Declaring, parsing and validating the options of the dataclasses in ``emocnn.config``."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Union, get_args, get_origin, overload

from emocnn.errors import UsageError


@dataclass(frozen=True)
class Option:
    """The help text, valid range and command-line syntax of a config field.

    Attributes:
        default_text: The default to show in ``--help``, where the field's default is None.
        limits: The inclusive minimum and maximum of an integer.
        parse: Converts the command-line text to the field's value.
        repeated_flag: The flag, if it may be repeated. ``parse`` then receives a list.
    """

    help: str
    metavar: str | None = None
    default_text: str | None = None
    limits: tuple[int, int] | None = None
    parse: Callable[[Any], object] | None = None
    repeated_flag: str | None = None


def validate_choice(name: str, value: object, choices: object) -> None:
    """Raise ``UsageError`` unless ``value`` is None or a member of the Literal ``choices``."""
    if value is not None and value not in get_args(choices):
        raise UsageError(f"unknown {name} {value!r}; choose from {', '.join(get_args(choices))}")


def validate_range(name: str, value: int | None, minimum: int, maximum: int) -> None:
    """Raise ``UsageError`` unless ``value`` is None or within the inclusive range."""
    if value is not None and not minimum <= value <= maximum:
        raise UsageError(f"{name} must be from {minimum} to {maximum:,}, not {value}")


def get_single_value(flag: str, values: Sequence[str] | None) -> str | None:
    """Return the only value of ``flag``. typer would silently keep the last of several."""
    if values and len(values) > 1:
        raise UsageError(f"{flag} was given {len(values)} times; give it once")
    return values[0] if values else None


def parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def parse_mapping(usage: str, pairs: Sequence[str]) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for pair in pairs:
        key, separator, value = (text.strip() for text in pair.partition("="))
        if not separator or mapping.setdefault(key, value) != value:
            raise UsageError(f"{usage}, not {pair!r}")
    return mapping


def get_options(config_type: type[Any]) -> dict[str, tuple[Any, Option]]:
    """Return the type (without ``| None``) and the ``Option`` of each field that has one."""
    options = {}
    for config_field in fields(config_type):
        if get_origin(config_field.type) is Annotated:
            annotation, option = get_args(config_field.type)
            members = get_args(annotation) if get_origin(annotation) is Union else (annotation,)
            is_optional = members[1:] == (type(None),)
            options[config_field.name] = members[0] if is_optional else annotation, option
    return options


class ValidatedConfig:
    """Validates the choices and limits that the fields of a dataclass declare."""

    def __post_init__(self) -> None:
        for name, (value_type, option) in get_options(type(self)).items():
            if option.limits:
                validate_range(name, getattr(self, name), *option.limits)
            elif get_origin(value_type) is Literal:
                validate_choice(name, getattr(self, name), value_type)


@overload
def build_configs[A](caller: str, options: Mapping[str, Any], a: type[A], /) -> tuple[A]: ...


@overload
def build_configs[A, B](
    caller: str, options: Mapping[str, Any], a: type[A], b: type[B], /
) -> tuple[A, B]: ...


@overload
def build_configs(caller: str, options: Mapping[str, Any], /, *types: type) -> tuple[Any, ...]: ...


def build_configs(caller: str, options: Mapping[str, Any], /, *types: type) -> tuple[Any, ...]:
    """Build one config of each of ``types`` from the ``options`` that are its fields.

    Raises:
        TypeError: A key of ``options`` is a field of no config. The message names ``caller``.
        UsageError: A value is invalid.
    """
    field_names = [{config_field.name for config_field in fields(type_)} for type_ in types]
    if unknown := set(options).difference(*field_names):
        raise TypeError(f"{caller}() got an unexpected keyword argument {min(unknown)!r}")
    return tuple(
        config_type(**{name: options[name] for name in names & options.keys()})
        for config_type, names in zip(types, field_names, strict=True)
    )
