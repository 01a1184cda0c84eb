"""Prints what a router or a bootstrap server needs: pyproject.toml's dependencies, less those of nodes alone."""

import re
import sys
import tomllib
from pathlib import Path

NODES_ALONE = {"torch", "triton"}

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = [line for extra in sys.argv[1:] for line in project["optional-dependencies"][extra]]
for line in project["dependencies"] + extras:
    if re.split(r"[^\w.-]", line)[0] not in NODES_ALONE:
        print(line)
