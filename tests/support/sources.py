"""Runs commands on a place."""

import json

from support import STORED, draw
from support.command_line import run

MODEL = STORED / "v3/svtr.onnx"


def predicted(*arguments):
    result = run("predict", MODEL, *arguments, "--json")
    return json.loads(result.stdout)["predictions"], " ".join(result.stderr.split())


CROP = draw("ab")


def refusal(*arguments):
    return " ".join(run(*arguments, status=2).stderr.split())
