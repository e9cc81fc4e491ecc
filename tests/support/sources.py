"""Runs `predict` on a place."""

import json

from support import STORED
from support.command_line import run

MODEL = STORED / "v3/svtr.onnx"


def predicted(*arguments):
    result = run("predict", MODEL, *arguments, "--json")
    return json.loads(result.stdout)["predictions"], " ".join(result.stderr.split())
