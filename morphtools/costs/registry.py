"""The costs that can be asked for by name."""

from morphtools.costs import measured_time, parameters, roofline
from morphtools.costs.bilinear import by_product, summed
from morphtools.costs.cost import CostKind
from morphtools.costs.tpu_cycles import TpuCycles

COSTS = {
    "flops": by_product("FLOPs", lambda each: (2 * each.repeats, 0, 0, 0)),
    "params": parameters.PARAMETERS,
    "activations": by_product("channels", lambda each: (0, 0, bool(each.layout), 0)),
    "bit_ops": by_product("bit operations", lambda each: (each.bits * each.repeats, 0, 0, 0)),
    "latency": summed("ns", roofline.charges),
    "tpu_cycles": CostKind("cycles", TpuCycles, sums_products=True),
    "time": CostKind("ns", measured_time.measure),
}
