"""CLI parameters, generated from the fields of the config dataclasses."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

import typer

from emocnn.config import ReportConfig
from emocnn.utils.options import Option, get_options

type Command = Callable[..., None]

MODEL_HELP = (
    "Checkpoint, 'default', 'whisper', 'large' (the most accurate; a 1.6 GB download) or 'is09'.  "
    "[default: the newest in ./models, else 'default']"
)

DataArgument = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="DATA",
        help="Feature files, directories or manifests.  [default: feats.npy]",
        show_default=False,
    ),
]
# A list, so that get_single_value can reject a repeated flag.
ModelOption = Annotated[list[str] | None, typer.Option("--model", metavar="MODEL", help=MODEL_HELP)]
OverwriteOption = Annotated[
    bool, typer.Option("--overwrite", help=get_options(ReportConfig)["overwrite"][1].help)
]


def format_examples(*commands: str) -> str:
    """Return a help epilog. The leading ``\\b`` disables line wrapping."""
    return "\b\nExamples:\n" + "\n".join(f"  emocnn {command}" for command in commands)


def add_options(
    config_type: type[Any], *names: str, exclude: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Return a decorator that adds the fields of ``config_type`` to a command as CLI options.

    The command receives the parsed values in ``**options``, except those that are None.

    Args:
        names: The fields to add; by default all that declare an ``Option``, minus ``exclude``.
    """
    declared = get_options(config_type)
    selected = {name: declared[name] for name in names or declared if name not in exclude}
    parameters = [
        _create_parameter(name, value_type, option, getattr(config_type, name, None))
        for name, (value_type, option) in selected.items()
    ]

    def decorate_command(command: Command) -> Command:
        def run_command(**arguments: Any) -> None:
            for name, (_, option) in selected.items():
                if (value := arguments.pop(name)) is not None:
                    arguments[name] = option.parse(value) if option.parse else value
            command(**arguments)

        existing = inspect.signature(command).parameters.values()
        explicit = [item for item in existing if item.kind is item.POSITIONAL_OR_KEYWORD]
        generated = [item for item in existing if item.kind is item.KEYWORD_ONLY]
        signature = inspect.Signature([*explicit, *parameters, *generated])
        vars(run_command)["__signature__"] = signature
        run_command.__doc__ = command.__doc__
        return run_command

    return decorate_command


def _create_parameter(
    name: str, value_type: Any, option: Option, default: object
) -> inspect.Parameter:
    flag = option.repeated_flag or f"--{name.replace('_', '-')}"
    if default is True:
        flag += f"/--no-{flag[2:]}"
    if value_type not in (bool, int, float) and get_origin(value_type) is not Literal:
        value_type, default = list[str] if option.repeated_flag else str, None
    help_text = option.help + f"  [default: {option.default_text}]" * bool(option.default_text)
    annotation = Annotated[value_type, typer.Option(flag, metavar=option.metavar, help=help_text)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
