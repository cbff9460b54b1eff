"""Compiles a `tf.function` with the real TPU compiler, on a machine with no TPU."""

import contextlib
import dataclasses
import importlib.util
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from morphtools.costs.hardware import CHIPS, chip_name
from morphtools.errors import MorphtoolsError, first_line

FORMAT, VERSION = "morphtools.compile", 1

_CYCLES = re.compile(r'"estimated_cycles":"(\d+)"')
# The compiler writes the largest integer for an op that it has no estimate for.
_NO_ESTIMATE = 2**62


@dataclasses.dataclass(frozen=True)
class Compiled:
    """What the TPU compiler says of one program on one device. None of it is a timing.

    Attributes:
        compiles: Whether the compiler accepts the program, but for its size.
        fits: Whether it fits in HBM. None if it does not compile.
        hbm_bytes: What its arguments, results, temporaries and code take.
        cycles: The sum of the compiler's estimates. A loop's body counts once.
        unestimated: The number of gathers, scatters and loops, which that sum leaves out.
        error: The compiler's reason for a refusal.
    """

    chip: str
    compiles: bool
    fits: bool | None = None
    hbm_bytes: int | None = None
    cycles: int | None = None
    unestimated: int = 0
    error: str = ""

    @property
    def ok(self) -> bool:
        """Whether it compiles and fits."""
        return self.compiles and bool(self.fits)

    def to_dict(self) -> dict[str, Any]:
        """Returns what `morphtools tpu compile --json` prints."""
        return {"format": FORMAT, "version": VERSION, "ok": self.ok} | dataclasses.asdict(self)

    def __str__(self) -> str:
        if not self.compiles:
            return f"It does not compile for {self.chip}: {self.error}"
        if self.hbm_bytes is None:
            return f"It compiles for {self.chip}, but does not fit in HBM: {self.error}"
        rest = f", without {self.unestimated} gathers, scatters or loops"
        return (
            f"It compiles for {self.chip}, and {'fits' if self.fits else 'does not fit'} in HBM: "
            f"{self.hbm_bytes / 2**30:.3f} of {CHIPS[self.chip].hbm_gib} GiB.\n"
            f"The compiler estimates {self.cycles:,} cycles{rest if self.unestimated else ''}. "
            "That is not a timing."
        )


# Takes a chip, a function with jit_compile=True, and its arguments or their specs.
Compiler = Callable[..., Compiled]


def is_installed() -> bool:
    """Returns whether the `compile` extra is there."""
    return all(importlib.util.find_spec(name) for name in ("jax", "libtpu"))


@contextlib.contextmanager
def running() -> Iterator[Compiler]:
    """Starts the compiler, for any number of programs."""
    if not is_installed():
        raise MorphtoolsError(
            'The TPU compiler is not installed. On Linux x86-64: pip install "morphtools[compile]".'
        )
    command = [sys.executable, "-m", "morphtools.cloud._compiler_process"]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stderr=log, **pipes) as process,
    ):

        def ask(request: dict[str, str]) -> dict[str, Any]:
            assert process.stdin is not None and process.stdout is not None
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps(request), file=process.stdin, flush=True)
            if answer := process.stdout.readline():
                return json.loads(answer)
            log.seek(0)
            last = " ".join(log.read().strip().splitlines()[-2:])[:400]
            raise MorphtoolsError(
                f"The TPU compiler stopped with status {process.wait()}. It needs the versions of "
                f'pip install "morphtools[compile]". It said: {last}'
            )

        try:
            yield lambda chip, function, *specs: _compile(ask, chip_name(chip), function, specs)
        finally:
            process.kill()


def _compile(ask: Callable[..., Any], chip: str, function: Any, arguments: Any) -> Compiled:
    try:
        module = function.experimental_get_compiler_ir(*arguments)(stage="stablehlo")
    except (tf.errors.OpError, ValueError) as error:
        return Compiled(chip, False, error=first_line(error))
    # TensorFlow leaves in an op that JAX's StableHLO lacks.
    module = module.replace("mhlo.copy ", "stablehlo.convert ")
    target = CHIPS[chip]
    answer = ask({"topology": target.topology, "chip_config": target.chip_config, "module": module})
    if "error" in answer:
        is_too_large = "RESOURCE_EXHAUSTED" in answer["error"]
        fits = False if is_too_large else None
        return Compiled(chip, is_too_large, fits, error=first_line(answer["error"]))
    estimates = [int(each) for each in _CYCLES.findall(answer["hlo"])]
    return Compiled(
        chip,
        compiles=True,
        fits=answer["bytes"] <= CHIPS[chip].hbm_gib * 2**30,
        hbm_bytes=answer["bytes"],
        cycles=sum(each for each in estimates if each < _NO_ESTIMATE),
        unestimated=len(re.findall(r" (?:gather|scatter|while)\(", answer["hlo"])),
    )
