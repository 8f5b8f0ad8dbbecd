"""CLI options map to the keyword arguments of the Python API."""

import inspect
from annotationlib import Format
from dataclasses import fields
from pathlib import Path
from unittest import mock

import pytest
import typer

import emocnn
from emocnn import config
from emocnn.cli.app import app

DATA_CONFIGS = [config.DataConfig, config.RuntimeConfig]
TRAINING_CONFIGS = [*DATA_CONFIGS, config.TrainingConfig]


@pytest.mark.parametrize(
    ("command", "config_types", "expected_cli_only"),
    [
        ("extract", DATA_CONFIGS, ""),
        ("train", TRAINING_CONFIGS, ""),
        ("evaluate", [*TRAINING_CONFIGS, config.CrossValidationConfig, config.ReportConfig], ""),
        ("predict", [config.PredictionConfig], "format no_report_audio output plot report"),
        ("explain", [], "details overwrite plot"),
        ("export", [], ""),
    ],
)
def test_every_option_is_a_keyword_except_presentation(command, config_types, expected_cli_only):
    method = getattr(emocnn.Model, command, None)
    keywords = set()
    for function in [emocnn.load, method] if method else [getattr(emocnn, command)]:
        keywords |= inspect.signature(function, annotation_format=Format.STRING).parameters.keys()
    keywords |= {field.name for config_type in config_types for field in fields(config_type)}
    names = {parameter.name for parameter in typer.main.get_command(app).commands[command].params}
    assert sorted(names - keywords) == expected_cli_only.split()


def test_option_values_are_parsed(run_main):
    arguments = "--column label=Emo --column file=Wav --target a --target b --classes x,y "
    arguments += "--init is09 --json out.json --no-report-audio --plain --batch-size 4"
    with mock.patch("emocnn.api.evaluate.evaluate", side_effect=emocnn.UsageError) as evaluate:
        assert run_main("evaluate", *arguments.split()).returncode == 2
    expected = {
        "columns": {"label": "Emo", "file": "Wav"},
        "targets": ["a", "b"],
        "classes": ["x", "y"],
        "init": "is09",
        "json": Path("out.json"),
        "report_audio": False,
        "plain": True,
        "batch_size": 4,
    }
    assert {name: evaluate.call_args.kwargs[name] for name in expected} == expected
