"""The files of the last release, from the repository's history."""

import subprocess

import pytest

from tests.support.paths import ROOT

COMMIT = "71d03c9"


def check_out(folder):
    """Writes that release's package and chart to the folder."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT, "kvrelay", "deploy"], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the commit {COMMIT} in the checkout's history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
