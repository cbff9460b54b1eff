"""Runs `tpu status` and `tpu compile`."""

import argparse
import json
from typing import Any

from morphtools import cloud
from morphtools.cli import inspect_commands
from morphtools.cloud.health import Node


def run(arguments: argparse.Namespace) -> int:
    """Prints the answer, and returns the exit status."""
    answer: Any
    if arguments.action == "status":
        node = Node(arguments.name, arguments.zone, arguments.project)
        answer = node.status() if arguments.wait is None else node.wait(arguments.wait)
        is_good = answer.condition == "healthy"
    else:
        answer = cloud.compile_model(
            inspect_commands.load(arguments),
            arguments.chip,
            arguments.batch_size,
            train=arguments.train,
            input_shape=arguments.input_shape,
        )
        is_good = answer.ok
    print(json.dumps(answer.to_dict(), indent=2) if arguments.json else answer)
    return 0 if is_good else inspect_commands.PROBLEMS_FOUND
