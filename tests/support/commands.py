"""Reading what a command printed."""

import json


def json_in(output):
    """The JSON among a command's lines. Before click 8.2, the runner mixes notes and warnings in."""
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))
