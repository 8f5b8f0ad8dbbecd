"""Generate the command reference from ``--help``: python docs/make_commands.py"""

from pathlib import Path

from typer.testing import CliRunner

from emocnn.cli.app import app

OUTPUT_PATH = Path(__file__).with_name("commands.md")
_INTRODUCTION = """# Commands

`python docs/make_commands.py` generates this page from `--help`. Results go to standard output;
progress, warnings and errors go to standard error. The exit status is 0 if every input was read, 1
if any failed, and 2 for a usage error. `emocnn --install-completion` installs shell completion.
"""


def build_reference() -> str:
    sections = [_INTRODUCTION]
    for arguments in [[], *([command.name] for command in app.registered_commands)]:
        help_text = CliRunner().invoke(app, [*arguments, "--help"], terminal_width=96).output
        title = " ".join(["emocnn", *arguments])
        sections.append(f"## {title}\n\n```text\n{help_text.strip()}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    OUTPUT_PATH.write_text(build_reference(), encoding="utf-8")
