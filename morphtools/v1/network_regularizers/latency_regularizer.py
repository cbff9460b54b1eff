"""Regularizers for latency in nanoseconds, by a roofline on named hardware."""

from typing import Any

from morphtools.options import Options
from morphtools.v1.network_regularizers import _base


class _OnHardware:
    _cost = "latency"

    def _choose(self, hardware: str, batch_size: int) -> None:
        self._options = Options(hardware=hardware, inference_batch=batch_size)
        self.cost_name = f"{hardware} Latency"


class GammaLatencyRegularizer(_OnHardware, _base.GammaRegularizer):
    """Gammas, weighed by latency. Further arguments are those of `GammaFlopsRegularizer`."""

    name = "Latency"

    def __init__(
        self,
        output_boundary: _base.Ops,
        gamma_threshold: float,
        hardware: str,
        batch_size: int = 1,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._choose(hardware, batch_size)
        super().__init__(output_boundary, gamma_threshold, *args, **kwargs)


class GroupLassoLatencyRegularizer(_OnHardware, _base.GroupLassoRegularizer):
    """Kernel norms, weighed by latency. Further arguments are `GroupLassoFlopsRegularizer`'s."""

    name = "Latency"

    def __init__(
        self,
        output_boundary: _base.Ops,
        threshold: float,
        hardware: str,
        batch_size: int = 1,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._choose(hardware, batch_size)
        super().__init__(output_boundary, threshold, *args, **kwargs)


class LogisticSigmoidLatencyRegularizer(_OnHardware, _base.LogisticSigmoidRegularizer):
    """Gates, weighed by latency. Further arguments are `LogisticSigmoidFlopsRegularizer`'s."""

    name = "LogisticSigmoidLatency"

    def __init__(
        self,
        output_boundary: _base.Ops,
        hardware: str,
        batch_size: int = 1,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._choose(hardware, batch_size)
        super().__init__(output_boundary, *args, **kwargs)
