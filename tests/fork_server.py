"""Imports fewlabel once, and forks a process for each command that processes.py sends it.

Each line of its input is a request in JSON, and each line of its output the answer.
"""

import gc
import json
import os
import runpy
import sys
from contextlib import nullcontext
from importlib import import_module

from narrow import narrow_networks

_SLOW_IMPORTS = ("fewlabel.cli.main", "fewlabel.commands.pretrain", "torch._dynamo")


def serve():
    """Returns in each new process, with its request, and in the server when its input ends."""
    for request in map(json.loads, sys.stdin):
        if "poll" in request:
            ended, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        elif not (answer := os.fork()):
            return request
        print(json.dumps(answer), flush=True)
    return None


def run(words, variables, streams, narrow):
    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_RDWR), number)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv[1:] = words
    with narrow_networks() if narrow else nullcontext():
        runpy.run_module("fewlabel", run_name="__main__")


if __name__ == "__main__":
    for name in _SLOW_IMPORTS:
        import_module(name)
    gc.freeze()
    if request := serve():
        run(**request)
