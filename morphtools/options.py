"""The options that `Regularizer`, `prune` and `shrink` share."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from morphtools.errors import MorphtoolsError, check_amount, check_count, suggestion


@dataclasses.dataclass(frozen=True)
class Options:
    """Settings of the score and the cost, and limits on what may shrink.

    Attributes:
        l1_fraction: For "group_lasso", the share of the score that is the mean magnitude of a
            channel's kernel, and not its root mean square.
        hardware: For "latency" and "tpu_cycles", the name of the hardware.
        inference_batch: For those and "time", the batch size that the model will be run at, on
            one device.
        runtime: For "time", what the model will be run on: "tensorflow", "litert", or a function
            from a Keras model to its seconds.
        threads: For "litert", how many it runs on. By default 1.
        xla: For "tensorflow", whether the model is compiled with XLA.
        verbose: For "time", whether to show the progress of timing on standard error.
        keep: Layers, or nested models, whose output channels all stay.
        tie: Lists of equally wide layers that must keep the same channels.
        input_boundary: Layers up to which nothing is counted or pruned.
        output_boundary: Layers after which nothing is counted or pruned.
    """

    l1_fraction: float = 0.0
    hardware: str = "TPUv5e"
    inference_batch: int = 1
    runtime: str | Callable[[Any], float] = "tensorflow"
    threads: int | None = None
    xla: bool = False
    verbose: bool = True
    keep: Sequence[str] = ()
    tie: Sequence[Sequence[str]] = ()
    input_boundary: Sequence[str] = ()
    output_boundary: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_amount("l1_fraction", self.l1_fraction)
        if self.l1_fraction > 1:
            raise MorphtoolsError(f"l1_fraction must be at most 1, found {self.l1_fraction}.")
        check_count("inference_batch", self.inference_batch)
        self._check_runtime()
        for argument in ("keep", "input_boundary", "output_boundary"):
            if not _are_names(getattr(self, argument)):
                raise MorphtoolsError(
                    f"{argument} must be a list of layer names, found {getattr(self, argument)!r}."
                )
        if not isinstance(self.tie, list | tuple) or not all(map(_are_names, self.tie)):
            raise MorphtoolsError(
                f"tie must be a list of lists of layer names, found {self.tie!r}."
            )

    def _check_runtime(self) -> None:
        if self.threads is not None:
            check_count("threads", self.threads)
        if not isinstance(self.xla, bool):
            raise MorphtoolsError(f"xla must be True or False, found {self.xla!r}.")
        for name, owner in (("threads", "litert"), ("xla", "tensorflow")):
            if getattr(self, name) and self.runtime != owner:
                raise MorphtoolsError(
                    f"{name} applies to runtime={owner!r} only, and would do nothing with "
                    f"runtime={self.runtime!r}."
                )


# The options that only one score or cost reads.
_TIMED = ("latency", "tpu_cycles")
_OWNERS = {
    "l1_fraction": ("group_lasso",),
    "hardware": _TIMED,
    "inference_batch": (*_TIMED, "time"),
    **dict.fromkeys(("runtime", "threads", "xla", "verbose"), ("time",)),
}


def parse_options(given: dict[str, Any], score: str | None, *costs: str) -> Options:
    """Checks the keyword arguments of a public function."""
    names = [field.name for field in dataclasses.fields(Options)]
    for name in given:
        if name not in names:
            raise MorphtoolsError(f"Unknown argument {name!r}. {suggestion(name, names)}")
        used = ("group_lasso" if score is None else score).split("+") if name in _OWNERS else []
        if used and not any(each in _OWNERS[name] for each in (*used, *costs)):
            raise MorphtoolsError(
                f"{name} applies to {' and '.join(map(repr, _OWNERS[name]))} only, and would do "
                f"nothing with score={score!r} and cost={costs[0]!r}."
            )
    return Options(**given)


def _are_names(names: Any) -> bool:
    return isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
