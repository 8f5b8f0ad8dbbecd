"""The manual's examples, command reference and links are valid."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer

import emocnn
from emocnn.cli.app import app
from tests.helpers import (
    ROOT,
    SAMPLE_PATH,
    SAMPLE_RATE,
    read_audio,
    write_audio,
    write_unseen_corpus,
)

PAGES = [ROOT / "README.md", ROOT / "models/builtin/README.md", *sorted(ROOT.glob("docs/*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def test_python_examples_run(whisper_model, capsys):
    write_unseen_corpus(Path("audio"))
    shutil.copy(SAMPLE_PATH, "clip.wav")
    write_audio(Path("interview.wav"), np.tile(np.pad(read_audio(), SAMPLE_RATE), 2))
    exec("\n".join(find_code_blocks(ROOT / "docs/python.md", "python")), {})
    stdout = capsys.readouterr().out
    assert "missing.wav error" in stdout and "(16, 384)" in stdout
    assert "no clip is labelled no such class" in stdout


def test_command_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs/make_commands.py"))
    assert script["OUTPUT_PATH"].read_text("utf-8").split() == script["build_reference"]().split()


def test_documented_commands_parse():
    group = typer.main.get_command(app)
    text = "\n".join(block for page in PAGES for block in find_code_blocks(page, "(?:sh|text)"))
    commands = re.findall(r"(?:^ *|[|&] )emocnn (\w.*)", text, re.M)
    assert len(commands) > 30
    for name, *arguments in (shlex.split(command, comments=True) for command in commands):
        assert group.commands[name].make_context(name, arguments).params


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            slugs = [re.sub(r"[^\w\- ]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in slugs


def test_citation_and_changelog_have_the_package_version():
    assert f"\nversion: {emocnn.__version__}\n" in (ROOT / "CITATION.cff").read_text("utf-8")
    assert f"\n## {emocnn.__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")
