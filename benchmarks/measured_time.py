"""Checks budgets of measured time on LiteRT with one thread. Needs the `hub` extra.

    python -m benchmarks.measured_time DATA_FOLDER [JOB ...]

A job is NET:speed or NET:accuracy, where NET is a pretrained task or any of `keras.applications`.
NET:accuracy:N refits on the Nth further set of training examples.
Each step runs in a new process, and adds a line to the results, so a stopped run goes on. The
models are timed here, as the files that TensorFlow's converter makes, with no code of morphtools.
"""

import argparse
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

JOBS = [
    *(f"{net}:speed" for net in ("MobileNetV2", "EfficientNetB0", "ResNet50", "distilbert")),
    *(f"{net}:accuracy" for net in ("resnet18", "distilbert")),
    "distilbert:accuracy:1",
]
STEPS = {"speed": ("first", "second"), "accuracy": ("by time", "by flops")}
AGAINST_FLOPS = ("MobileNetV2", "EfficientNetB0")
BUDGETS = {"first": 0.5, "second": 0.7, "resnet18": 0.7, "distilbert": 0.5}
SHAPES = {"resnet18": (224, 224, 3), "distilbert": {"token_ids": (64,), "padding_mask": (64,)}}
TIME = {"cost": "time", "runtime": "litert", "threads": 1}
ROUNDS, MATCHINGS, EQUAL = 60, 4, 0.015


class Net:
    def __init__(self, name, arguments, draw=0):
        import keras

        keras.utils.set_random_seed(0)
        self.clock = time.thread_time if arguments.cpu_clock else time.perf_counter
        if name in SHAPES:
            from benchmarks import pretrained

            self.task = pretrained.TASKS[name](arguments.data)
            start = draw * arguments.examples
            self.examples = self.task.train[0][start : start + arguments.examples]
            self.model, self.shape = self.task.model, SHAPES[name]
        else:
            from tests import kit

            # With gammas that are all 1, every channel would rank the same.
            self.model = kit.randomize(getattr(keras.applications, name)(weights=None))
            self.shape = self.model.input_shape[1:]

    def prune(self, budget, **options):
        import morphtools as mt

        return mt.prune(self.model, budget, input_shape=self.shape, **options)

    def flops(self, model):
        import morphtools as mt

        return mt.profile(model, self.shape).flops / mt.profile(self.model, self.shape).flops

    def shipped(self, model):
        """Returns a call of the model's .tflite file."""
        import keras
        import numpy as np
        import tensorflow as tf
        from ai_edge_litert.interpreter import Interpreter

        if isinstance(self.shape, dict):
            specs = {key: tf.TensorSpec((1, *shape), "int32") for key, shape in self.shape.items()}
        else:
            specs = tf.TensorSpec((1, *self.shape))
        with tempfile.TemporaryDirectory() as folder:
            # Not model.export, which a KerasHub task may have taken for its own use.
            keras.Model.export(model, folder, verbose=False, input_signature=[specs])
            content = tf.lite.TFLiteConverter.from_saved_model(folder).convert()
        interpreter = Interpreter(model_content=content, num_threads=1)
        interpreter.allocate_tensors()
        for each in interpreter.get_input_details():
            interpreter.set_tensor(each["index"], np.ones(each["shape"], each["dtype"]))
        return interpreter.invoke

    def ratio(self, call, reference):
        def seconds(function):
            function()
            start = self.clock()
            function()
            return self.clock() - start

        return statistics.median(seconds(call) / seconds(reference) for _ in range(ROUNDS))


def speed(net, name, step):
    start = time.perf_counter()
    result = net.prune(BUDGETS[step], **TIME)
    row = {"budget": BUDGETS[step], "seconds of the call": time.perf_counter() - start}
    small, row["flops"] = net.shipped(result.model), net.flops(result.model)
    row["original ms"] = 1e3 * result.timing.before
    row["time by morphtools"] = result.timing.after / result.timing.before
    row["time"] = net.ratio(small, net.shipped(net.model))
    if step == "first" and name in AGAINST_FLOPS:
        by_flops = net.shipped(net.prune(row["flops"]).model)
        row["time over that of a cut by flops"] = net.ratio(small, by_flops)
    return row


def accuracy(net, name, by_time):
    """Cuts by time, or given that row, seeks the budget of FLOPs that takes as long."""
    from scipy import special

    def probabilities(model):
        return special.softmax(model.predict(net.task.test[0], verbose=0), -1)

    original, given = net.shipped(net.model), probabilities(net.model)

    def row_of(budget, **options):
        model = net.prune(budget, data=net.examples, **options).model
        taken, found = net.ratio(net.shipped(model), original), probabilities(model)
        return {
            "budget": budget,
            "flops": net.flops(model),
            "time": taken,
            "accuracy": 100 * float((found.argmax(-1) == net.task.test[1]).mean()),
            # The KL divergence from the original's answers.
            "divergence": float(special.rel_entr(given, found).sum(-1).mean()),
        }

    if by_time is None:
        return row_of(BUDGETS[name], **TIME)
    wanted, rows = by_time["time"], [row_of(by_time["flops"])]
    while len(rows) < MATCHINGS and abs(rows[-1]["time"] / wanted - 1) > EQUAL:
        rows.append(row_of(min(rows[-1]["budget"] * wanted / rows[-1]["time"], 1)))
    return min(rows, key=lambda row: abs(row["time"] - wanted)) | {"tries": rows}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--out", type=pathlib.Path, default="runs/measured_time")
    parser.add_argument("--cpu_clock", action="store_true", help="steadier on a busy machine")
    parser.add_argument("--examples", type=int, default=512, help="the most to refit on")
    parser.add_argument("--step", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = arguments.out / "results.jsonl"

    def done():
        rows = map(json.loads, results.read_text().splitlines()) if results.exists() else ()
        return {(row["job"], row["step"]): row for row in rows}

    for job in arguments.jobs:
        name, kind, *draw = job.split(":")
        if step := arguments.step:
            warnings.filterwarnings("ignore", "The cut moved")
            cache = arguments.out / name
            for old in cache.glob("timings-*.json") if step == "first" else ():
                old.unlink()
            os.environ["MORPHTOOLS_CACHE"] = str(cache)
            net, earlier = Net(name, arguments, *map(int, draw)), done().get((job, "by time"))
            row = speed(net, name, step) if kind == "speed" else accuracy(net, name, earlier)
            with results.open("a") as file:
                row = {"job": job, "step": step, **row, "load": os.getloadavg()[1]}
                print(json.dumps(row), file=file)
            return
        for step in STEPS[kind]:
            if (job, step) not in done():
                command = [sys.executable, "-m", __spec__.name, arguments.data, job, "--step", step]
                flags = ["--out", arguments.out, f"--examples={arguments.examples}"]
                flags += ["--cpu_clock"] * arguments.cpu_clock
                subprocess.run([*command, *flags], check=True)
            figures = done()[job, step].items()
            shown = ", ".join(f"{k} {v:.4g}" for k, v in figures if isinstance(v, float))
            print(f"{job}, {step}: {shown}", flush=True)


if __name__ == "__main__":
    main()
