"""Lets `python -m kvrelay` stand in for the `kvrelay` command."""

from kvrelay.cli import main

main()
