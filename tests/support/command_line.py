"""The real command line's parser, without running the command."""

from typer.main import get_command

from kvrelay.cli import app

COMMANDS = get_command(app).commands


def parsed(command, *words):
    return COMMANDS[command].make_context(command, list(words)).params
