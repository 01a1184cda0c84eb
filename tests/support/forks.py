"""Processes that are forked from a server, which imports torch once for all."""

import multiprocessing
from multiprocessing import forkserver

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["torch", "pytest", "psutil"])

# Now, or its children would all be in the network namespace of the first test to need one. They import this too.
if multiprocessing.current_process().name == "MainProcess":
    forkserver.ensure_running()
