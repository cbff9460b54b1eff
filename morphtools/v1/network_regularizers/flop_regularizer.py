"""Regularizers for FLOPs."""

from morphtools.v1.network_regularizers import _base


class GammaFlopsRegularizer(_base.GammaRegularizer):
    """Gammas, weighed by FLOPs."""

    name, cost_name, _cost = "GammaFlops", "FLOPs", "flops"


class GroupLassoFlopsRegularizer(_base.GroupLassoRegularizer):
    """Kernel norms, weighed by FLOPs."""

    name, cost_name, _cost = "GroupLassoFlops", "FLOPs", "flops"


class LogisticSigmoidFlopsRegularizer(_base.LogisticSigmoidRegularizer):
    """Gates, weighed by FLOPs."""

    name, cost_name, _cost = "LogisticSigmoidFlops", "FLOPs", "flops"
