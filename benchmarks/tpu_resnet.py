"""Asks the TPU compiler about a bfloat16 ResNet50 at batch 128. Run it with `make bench-tpu`.

It compares three ways of pruning, and weighs the regularizer's term against a training step.
"""

import argparse

import keras
import tensorflow as tf

import morphtools as mt
from morphtools.cloud import compiler, model_step
from tests import kit

BATCH = 128
BUDGET = 0.6


def resnet50() -> keras.Model:
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    return kit.randomize(keras.applications.ResNet50(weights=None))


def cycles(
    compile_for: compiler.Compiler, chip: str, model: keras.Model, train: bool = False
) -> int:
    compiled = compile_for(chip, *model_step.step_of(model, BATCH, train, None))
    assert compiled.ok, compiled
    return compiled.cycles


def compare(compile_for: compiler.Compiler, chip: str) -> None:
    model = resnet50()
    for_tpu = mt.prune(model, BUDGET, "tpu_cycles", hardware=chip, inference_batch=BATCH).model
    flops = mt.profile(for_tpu).flops
    rivals = {
        "tpu_cycles": for_tpu,
        "flops": mt.prune(model, flops).model,
        "flops, round_to=128": mt.prune(model, flops, round_to=128).model,
    }
    for name, pruned in rivals.items():
        share = mt.profile(pruned).flops / mt.profile(model).flops
        print(
            f"| {chip} | {name} | {share:.1%} | {cycles(compile_for, chip, pruned):,} |", flush=True
        )


def weigh_term(compile_for: compiler.Compiler, chip: str) -> None:
    model = resnet50()
    regularizer, gammas = mt.Regularizer(model), [norm.gamma for norm in kit.norms(model)]

    @tf.function(jit_compile=True, autograph=False)
    def term_and_gradient() -> tuple[tf.Tensor, list[tf.Tensor]]:
        with tf.GradientTape() as tape:
            term = regularizer.term()
        return term, tape.gradient(term, gammas)

    term = compile_for(chip, term_and_gradient)
    assert term.unestimated == 0, term
    print(f"{chip}: the term with its gradient takes {term.cycles:,} cycles", flush=True)
    step = cycles(compile_for, chip, model, train=True)
    print(f"{chip}: a training step takes {step:,}, so the term is {term.cycles / step:.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["v6e", "v5e", "term"])
    with compiler.running() as compile_for:
        for part in parser.parse_args().parts:
            weigh_term(compile_for, "v5e") if part == "term" else compare(compile_for, part)


if __name__ == "__main__":
    main()
