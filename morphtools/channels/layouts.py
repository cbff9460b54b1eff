"""Which operand and axis means what in the ops that multiply by a kernel."""

import dataclasses

from morphtools.graph.flat import Node, Value, Weight, weight_behind


@dataclasses.dataclass(frozen=True)
class Layout:
    """The operands of a convolution or a matrix product, and their channel axes."""

    data: Value
    kernel: Value
    output: Value
    data_axis: int
    output_axis: int
    kernel_in: int
    kernel_out: int
    is_depthwise: bool = False
    is_transposed: bool = False

    def stored(self, kernel_axis: int) -> tuple[Weight, int] | None:
        """Returns the weight behind the kernel, if any, and where it has this channel axis."""
        weight = weight_behind(self.kernel)
        if (
            weight is None
            or self.kernel.shape is None
            or weight.shape[-2:] != self.kernel.shape[-2:]
        ):
            return None
        return weight, kernel_axis - len(self.kernel.shape) + len(weight.shape)


def layout_of(node: Node) -> Layout:
    """Returns the layout of a node whose type is in `KERNEL_OPS`."""
    output = node.outputs[0]
    if node.type == "MatMul":
        data, kernel = node.inputs
        data_axis = 0 if node.attr("transpose_a") else 1
        kernel_in = 1 if node.attr("transpose_b") else 0
        return Layout(data, kernel, output, data_axis, 1, kernel_in, 1 - kernel_in)
    axis = channel_axis(node, rank=len(node.attr("data_format")))
    last = len(node.attr("data_format")) - 1
    if node.type in ("Conv2DBackpropInput", "Conv3DBackpropInputV2"):
        _, kernel, data = node.inputs
        return Layout(data, kernel, output, axis, axis, last, last - 1, is_transposed=True)
    data, kernel = node.inputs
    is_depthwise = node.type == "DepthwiseConv2dNative"
    return Layout(data, kernel, output, axis, axis, last - 1, last, is_depthwise)


def channel_axis(node: Node, rank: int) -> int:
    """Returns the axis that the op's `data_format` gives to channels."""
    return 1 if node.attr("data_format").startswith("NC") else rank - 1
