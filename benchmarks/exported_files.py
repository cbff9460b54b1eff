"""Sets four .tflite files of a model side by side. Needs the `hub` extra.

    python -m benchmarks.exported_files DATA_FOLDER [MODEL ...]

They are in float, quantized, pruned to half the time, and both at half the time of quantizing
alone. Each step has a process of its own, and is skipped once its file exists, so a stopped run
goes on. Accuracy and time are measured here, on LiteRT with one thread and no code of morphtools.
"""

import argparse
import functools
import json
import os
import pathlib
import subprocess
import sys
import time

from benchmarks import timing

MODELS = ("distilbert", "resnet18")
FILES = ("float", "quantized", "pruned", "both")
# Each is named after the last file that it writes.
STEPS = ("both.tflite", "float.tflite", "pruned.tflite", "results.json")
ROUNDS = 60


def make(task, step: str, folder: pathlib.Path) -> None:
    import morphtools as mt

    def export(result, name: str) -> None:
        print(result, result.export(folder / f"{name}.tflite"), sep="\n")
        print(f"{time.process_time():.0f} CPU-seconds so far.", flush=True)

    model, data = task.model, task.calibration
    if step == "float.tflite":
        export(mt.prune(model, 1, "bytes", data=data), "float")
    elif step == "pruned.tflite":
        export(mt.prune(model, 0.5, "time", data=data, runtime="litert"), "pruned")
    else:
        pruner = mt.Pruner(model, "time", data=data, quantize="int8")
        export(whole := pruner.prune(1), "quantized")
        export(pruner.prune(0.5 * whole.timing.after / whole.timing.before), "both")


def measure(task, folder: pathlib.Path) -> None:
    import numpy as np
    from ai_edge_litert.interpreter import Interpreter

    inputs, labels = task.model.preprocessor(task.test[0]), task.test[1]
    rows, calls = {}, []
    for name in FILES:
        path = folder / f"{name}.tflite"
        run = Interpreter(str(path), num_threads=1).get_signature_runner()
        columns = {
            key: np.asarray(inputs[key] if isinstance(inputs, dict) else inputs, each["dtype"])
            for key, each in run.get_input_details().items()
        }
        feeds = [{k: v[at : at + 1] for k, v in columns.items()} for at in range(len(labels))]
        answers = [next(iter(run(**feed).values())).argmax() for feed in feeds]
        rows[name] = {"accuracy": 100 * np.mean(answers == labels), "bytes": path.stat().st_size}
        # The second of two calls finds the caches warm.
        calls += [functools.partial(run, **feeds[0])] * 2
    seconds = timing.medians(*calls, rounds=ROUNDS, clock=time.thread_time, collects=False)
    for name, taken in zip(FILES, seconds[1::2], strict=True):
        rows[name] |= {"ms": 1e3 * taken, "load": os.getloadavg()[1]}
    (draft := folder / "results.draft").write_text(json.dumps(rows, indent=2))
    draft.replace(folder / "results.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path, help="the folder of the data sets")
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--out", type=pathlib.Path, default="runs/exported_files")
    parser.add_argument("--step", choices=STEPS, help="run only this one")
    arguments = parser.parse_args()
    for name in arguments.models:
        folder = arguments.out / name
        if step := arguments.step:
            timing.use_one_thread()
            from benchmarks import pretrained

            task = pretrained.TASKS[name](arguments.data)
            measure(task, folder) if step == STEPS[-1] else make(task, step, folder)
            continue
        for step in (each for each in STEPS if not (folder / each).exists()):
            flags = ["--out", arguments.out, "--step", step]
            command = [sys.executable, "-m", __spec__.name, arguments.data, name, *flags]
            subprocess.run(command, check=True)
        for file, row in json.loads((folder / STEPS[-1]).read_text()).items():
            size = f"{row['bytes'] / 1e6:.1f} MB"
            print(f"{name}, {file}: {row['accuracy']:.1f}%, {size}, {row['ms']:.2f} ms", flush=True)


if __name__ == "__main__":
    main()
