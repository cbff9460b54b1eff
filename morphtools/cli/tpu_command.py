"""Runs `tpu status`, `tpu compile` and `tpu selftest`."""

import argparse
import functools
import json

from morphtools import cloud
from morphtools.cli import inspect_commands, tpu_selftest
from morphtools.cloud.compiler import Compiled
from morphtools.cloud.health import Node, Status
from morphtools.errors import check_amount, printable


def run(arguments: argparse.Namespace) -> int:
    """Prints the answer, and returns the exit status."""
    if arguments.action == "selftest":
        return _selftest(arguments)
    answer: Status | Compiled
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
    print(
        json.dumps(answer.to_dict(), indent=2)
        if arguments.json
        else printable(answer, keep_lines=True)
    )
    return 0 if is_good else inspect_commands.PROBLEMS_FOUND


def _selftest(arguments: argparse.Namespace) -> int:
    check_amount("timeout", arguments.timeout)
    connect = functools.cache(
        lambda: cloud.connect(
            "local" if arguments.name is None and not arguments.devices else arguments.name,
            devices=arguments.devices,
            zone=arguments.zone,
            project=arguments.project,
            timeout=arguments.timeout,
        )
    )
    if arguments.devices:
        connect()  # A wrong name is bad input, and no verdict on a device.
    # Line by line, so that there is a report even if a TPU's runtime aborts the process.
    if not arguments.json:
        for name, version in tpu_selftest.versions().items():
            print(f"{name:<17} {version}")
        print(flush=True)
    done = []
    for stage in tpu_selftest.stages(connect, arguments.checkpoint_dir):
        done.append(stage)
        if not arguments.json:
            print(printable(stage, keep_lines=True), flush=True)
    report = tpu_selftest.to_dict(done)
    if arguments.json:
        print(json.dumps(report, indent=2))
    return 0 if report["ok"] else inspect_commands.PROBLEMS_FOUND
