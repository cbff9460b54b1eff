"""Measures what the JAX backend costs on ResNet50: the term in a step, and the child in a prune."""

import argparse
import os
import re
import resource
import subprocess
import sys
import time

from benchmarks.timing import medians, use_one_thread

BATCH = 8


def step() -> None:
    import jax
    import keras
    import numpy as np

    import morphtools as mt

    model = keras.applications.ResNet50(weights=None)
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.optimizer.build(model.trainable_variables)
    batch = np.ones((BATCH, 224, 224, 3), "float32"), np.zeros(BATCH, "int32")
    regularizer = mt.Regularizer(model)

    def traced():
        parts = model.trainable_variables, model.non_trainable_variables
        parts += model.optimizer.variables, model.metrics_variables
        state = tuple([each.value for each in part] for part in parts)
        found = jax.jit(lambda *given: model.train_step(*given)).trace(state, batch)
        text = found.lower(lowering_platforms=("tpu",)).as_text()
        compiled = found.lower().compile()
        count = len(re.findall(r"stablehlo\.(?:dynamic_)?(?:gather|scatter)\"?\(", text))
        return lambda: jax.block_until_ready(compiled(state, batch)), count

    plain, plain_gathers = traced()
    regularizer.attach(1e-9)
    with_term, gathers = traced()

    def term(values):
        with keras.StatelessScope(list(zip(model.trainable_variables, values, strict=True))):
            return regularizer.term()

    gammas = [i for i, each in enumerate(model.trainable_variables) if each.name == "gamma"]
    values = [each.value for each in model.trainable_variables]

    @jax.jit
    def gradients(values):
        found = jax.grad(term)(values)
        return [found[index] for index in gammas]

    runs = plain, with_term, lambda: jax.block_until_ready(gradients(values))
    before, after, alone = medians(*runs, rounds=7, clock=time.process_time)
    print(f"A step of {BATCH}: {after:.3f} s with the term / {before:.3f} s = {after / before:.3f}")
    print(f"The term's gradient alone: {1e3 * alone:.2f} ms, or {alone / before:.3%} of a step")
    print(
        f"Gathers and scatters, lowered for a TPU: {gathers} with the term, {plain_gathers} without"
    )


def prune() -> None:
    import keras

    import morphtools as mt
    from morphtools.on_jax import child

    model = keras.applications.ResNet50(weights=None)
    start, own = time.perf_counter(), time.process_time()
    mt.prune(model, 0.5)
    wall, own = time.perf_counter() - start, time.process_time() - own
    if keras.backend.backend() == "jax":
        child.current().stop()
    own += sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    print(f"A first prune under {keras.backend.backend()}: {wall:.1f} s, {own:.1f} s of CPU time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["step", "prune"])
    if part := parser.parse_args().part:
        return globals()[part]()
    use_one_thread()
    for backend, part in (("tensorflow", "prune"), ("jax", "prune"), ("jax", "step")):
        settings = {"KERAS_BACKEND": backend, "JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}
        command = [sys.executable, "-W", "ignore", "-m", __spec__.name, part]
        subprocess.run(command, env=os.environ | settings, check=True)


if __name__ == "__main__":
    main()
