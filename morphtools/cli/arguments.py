"""The flags of each command. Nothing here imports TensorFlow."""

import argparse
import re
from collections.abc import Callable
from typing import Any, NoReturn

from absl.flags import argparse_flags

import morphtools
from morphtools._util import amounts
from morphtools._util.files import location
from morphtools.cli.config import RunConfig, read_runtime
from morphtools.errors import printable

# The keys of a run config that are flags too.
OVERRIDES = [key for key in RunConfig.model_fields if key != "version"]

_KINDS: dict[str, dict[str, Any]] = {
    "tie": {"action": "append", "nargs": "+", "metavar": "LAYER"},
    **{key: {"nargs": "?", "const": "true"} for key in ("distill", "from_logits", "trust", "xla")},
    **{
        key: {"action": "append", "metavar": "NAME"}
        for key in ("keep", "input_boundary", "output_boundary", "metrics", "devices")
    },
}


class _Parser(argparse_flags.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # It quotes arguments, which a shell may have taken from the names of files.
        argparse.ArgumentParser.error(self, printable(message))


def parser() -> argparse.ArgumentParser:
    """Returns the parser. Its result names the chosen command in `command`."""
    top = _Parser(prog="morphtools", description=morphtools.__doc__)
    top.add_argument("--version", action="version", version=f"%(prog)s {morphtools.__version__}")
    commands = top.add_subparsers(required=True, metavar="COMMAND", dest="command")

    def command(name: str, about: str, under: Any = commands) -> Callable[..., object]:
        # Once absl's logging is imported, every parser starts with its --log_dir.
        own = under.add_parser(name, help=about, description=about, conflict_handler="resolve")
        return own.add_argument

    demo = command(
        "demo",
        "Train a small ResNet on handwritten digits, and shrink it to a quarter of its FLOPs.",
    )
    demo("--out", type=location, default="runs/demo", help="where to write (default: %(default)s)")

    shrink = command("shrink", "Shrink a model to a budget, as a YAML run config says.")
    shrink("config", type=location, metavar="CONFIG.yaml")
    shrink(
        "--dry_run",
        action="store_true",
        help="print the resolved config as JSON, and check the model and the data",
    )
    for key in OVERRIDES:
        shrink(f"--{key}", **_KINDS.get(key, {}), help="in place of the config's own")
    for flag in (demo, shrink):
        flag("--overwrite", action="store_true", help="start anew, and replace the outputs")
    about = "go on with the stopped run, even if the model's weights are not those it started from"
    shrink("--resume", action="store_true", help=about)

    prune = command("prune", "Remove channels from a saved model, with no training.")
    _model_flags(prune)
    prune("--out", type=location, help="the .tflite, .onnx, .keras or .h5 file to write")
    about = "int8, for a .tflite or .onnx file. It calibrates on --data"
    prune("--quantize", type=str.lower, help=about)
    about = "cut all blocks of a KerasHub model alike, so that it loads without morphtools"
    prune("--uniform", action="store_true", help=about)
    prune(
        "--budget",
        type=_budget,
        action="append",
        metavar="[COST=]AMOUNT",
        help="such as 0.5, 25%%, 8ms, 40MB or params=3M. Repeat it for several costs. Without it "
        "or --structure, only dead channels go",
    )
    sources = "an .npy, .npz, .csv, .tsv or .txt file, a folder of images or module:function"
    prune("--data", metavar="SOURCE", help=f"examples to rank and refit on: {sources}")
    prune("--validation_data", metavar="SOURCE", help="other examples, for fidelity and metrics")
    about = "in place of a budget: how much the metric may lose, such as 0.01 or 1%%"
    prune("--max_drop", type=_drop, metavar="AMOUNT", help=about)
    prune("--metric", metavar="NAME", help="for --max_drop (default: the first compiled one)")
    prune("--rescale", type=amounts.number, default=1, help="a factor for pixels and arrays")
    prune("--log_dir", type=location, metavar="FOLDER", help="where to write report.html")
    prune("--structure", type=location, metavar="FILE", help="a structure file to apply")
    prune("--save_structure", type=location, metavar="FILE", help="where to write what was kept")
    prune("--round_to", type=int, default=1, metavar="N", help="keep multiples of N channels")
    prune("--min_width", type=int, default=1, metavar="N", help="keep at least N channels")
    prune("--no_factor", action="store_true", help="remove channels only, and split no layer")
    prune("--threshold", type=amounts.number, help="the score up to which a channel is dead")
    prune("--overwrite", action="store_true", help="replace files that exist")

    explain = command("explain", "Say why a layer is frozen, or why two shrink together.")
    _model_flags(explain)
    explain("layer", metavar="LAYER")
    explain("other", metavar="OTHER_LAYER", nargs="?")

    profile = command("profile", "Count a saved model's parameters, memory, MACs and latency.")
    _model_flags(profile)
    profile("--compare", type=location, metavar="OTHER", help="a second model to set beside it")
    profile("--hardware", default="TPUv5e", help="for the latency (default: %(default)s)")
    profile("--batch_size", type=int, default=1, metavar="N", help="for the latency and the time")

    check = command("check", "List what keeps a saved model from suiting a target.")
    _model_flags(check)
    check("--target", default="tpu", help="tpu, prunable or a YAML file (default: %(default)s)")
    check("--batch_size", type=int, metavar="N", help="for tpu: the batch on one core")
    check("--train", action="store_true", help="for tpu: check the forward pass of training")
    check("--strict", action="store_true", help="exit with 1 on warnings too")
    check("--chip", default="v5e", help="for tpu: what to compile for, or none (default: v5e)")

    about = "Ask after a Cloud TPU, test one, or compile for one."
    on_tpu = commands.add_parser("tpu", help=about, description=about)
    actions = on_tpu.add_subparsers(required=True, metavar="ACTION", dest="action")
    status = command("status", "Say whether a named TPU is healthy, and if not, why.", actions)
    status("name", metavar="NAME")
    status("--zone", help="by default that of this Compute Engine machine")
    status("--project", help="by default that of this Compute Engine machine")
    status("--wait", type=float, metavar="SECONDS", help="how long to wait for it to be ready")
    build = command("compile", "Compile a saved model with the TPU compiler, and no TPU.", actions)
    _model_flags(build)
    build("--chip", default="v5e", help="v2, v3, v4, v5e, v5p or v6e (default: %(default)s)")
    build("--batch_size", type=int, default=128, metavar="N", help="on one device (default: 128)")
    build("--train", action="store_true", help="compile a training step")
    test = command("selftest", "Shrink, resume and compare a small model on a TPU.", actions)
    test("name", metavar="NAME", nargs="?", help="a TPU's name or address (default: local)")
    test("--zone", help="of a named TPU")
    test("--project", help="of a named TPU")
    test("--devices", action="extend", nargs="+", metavar="NAME", help="in place of a TPU")
    test("--timeout", type=float, default=300, metavar="SECONDS", help="to connect (default: 300)")
    test("--checkpoint_dir", type=location, metavar="FOLDER", help="by default the temporary one")
    for flag in (profile, check, status, build, test):
        flag("--json", action="store_true", help="print JSON")

    for flag in (prune, explain, check):
        flag("--score", type=str.lower, help="gamma, group_lasso or gate. By default it is chosen")
        flag(
            "--cost",
            type=str.lower,
            default="flops",
            help="flops, params, activations, bit_ops, latency, tpu_cycles, time, or for prune "
            "bytes",
        )
        flag("--hardware", help="for the latency cost, such as TPUv5e")
        flag("--inference_batch", type=int, metavar="N", help="for the latency and time costs")
        flag("--keep", action="append", metavar="LAYER", help="a layer to keep whole. Repeatable")
    for flag in (prune, explain, check, profile):
        about = "what to measure time on: tensorflow, litert or your own module:function"
        flag("--runtime", type=lambda text: read_runtime(text, None), help=about)
        flag("--threads", type=int, metavar="N", help="for litert (default: 1)")
        flag("--xla", action="store_true", default=None, help="for tensorflow: compile with XLA")
    return top


def _drop(text: str) -> float:
    try:
        return amounts.number(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"expected such as 0.01 or 1%: {error}") from None


def _model_flags(flag: Callable[..., object]) -> None:
    flag("model", type=location, metavar="MODEL", help="a .keras or .h5 file, or a SavedModel")
    flag("--signature", help="which signature of a SavedModel to take")
    flag("--trust", action="store_true", help="let the file run Python code, and reach other files")
    flag(
        "--input_shape",
        type=_shape,
        action="append",
        metavar="H,W,C",
        help="the shape of one example, where the model leaves it open. Once for each input",
    )


def _budget(text: str) -> tuple[str | None, float | str]:
    cost, _, amount = text.rpartition("=")
    try:
        return cost.strip().lower() or None, amounts.budget(amount)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x ]\s*", text.lower().strip("()[], "))
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"expected sizes such as 224,224,3, found {text!r}")
    return tuple(map(int, sizes))
