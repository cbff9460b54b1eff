"""Which operand and axis means what in the ops that multiply by a kernel."""

import dataclasses

from morphtools.graph.flat import CONTRACTION_OPS, Node, Value, Weight, weight_behind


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

    @property
    def groups(self) -> int:
        """The number of groups, each of which reads its own part of the input channels."""
        if self.data.shape is None or self.kernel.shape is None:
            return 1
        width, rows = self.data.shape[self.data_axis], self.kernel.shape[self.kernel_in]
        return width // rows if width and rows else 1

    def stored(self, kernel_axis: int) -> tuple[Weight, int] | None:
        """Returns the weight behind the kernel, if any, and where it has this channel axis."""
        weight = weight_behind(self.kernel)
        if (
            weight is None
            or self.kernel.shape is None
            or weight.shape[-2:] != self.kernel.shape[-2:]
            or len(self.kernel.shape) - kernel_axis > len(weight.shape)
        ):
            return None
        return weight, kernel_axis - len(self.kernel.shape) + len(weight.shape)


def layout_of(node: Node, is_stack: bool = False) -> Layout | None:
    """Returns the layout of a product, or None for an einsum or the like that has no kernel.

    Args:
        is_stack: Whether a kernel of over two axes is a stack of matrices, as of experts. If not,
            the first of several axes is the channels, as the heads are in an attention kernel.
    """
    if node.type in CONTRACTION_OPS:
        return _contraction_layout(node, is_stack)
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


def labels_of(node: Node) -> list[list[object]]:
    """Labels the axes of a contraction's operands, then of its result, as an einsum would.

    An axis that is only broadcast gets a label of its own.
    """
    if node.type == "Einsum":
        equation = node.attr("equation")
    else:
        left, right = "ji" if node.attr("adj_x") else "ij", "kj" if node.attr("adj_y") else "jk"
        equation = f"...{left},...{right}->...ik"
    shapes = [value.shape or () for value in (*node.inputs, node.outputs[0])]
    labelled: list[list[object]] = []
    for term, shape in zip(equation.replace("->", ",").split(","), shapes, strict=True):
        head, _, tail = term.partition("...")
        labelled.append([*head, *range(len(head) + len(tail) - len(shape), 0), *tail])
    sizes = dict(zip(labelled[-1], shapes[-1], strict=True))
    for labels, shape in zip(labelled[:-1], shapes, strict=False):
        for axis, label in enumerate(labels):
            if shape[axis] == 1 and sizes.get(label, 1) != 1:
                labels[axis] = object()
    return labelled


def rows_of(node: Node, at: Layout) -> dict[int, int]:
    """Returns the data's axes that a matrix product only passes on, each with the output's."""
    if node.type not in CONTRACTION_OPS:
        return {1 - at.data_axis: 0} if node.type == "MatMul" else {}
    *operands, result = labels_of(node)
    of_data, of_kernel = (operands[node.inputs.index(each)] for each in (at.data, at.kernel))
    passed = set(result) - set(of_kernel)
    return {axis: result.index(label) for axis, label in enumerate(of_data) if label in passed}


def _contraction_layout(node: Node, is_stack: bool) -> Layout | None:
    if [value.node.is_activation for value in node.inputs] not in ([True, False], [False, True]):
        return None
    *operands, result = labels_of(node)
    pairs = zip(node.inputs, operands, strict=True)
    (kernel, of_kernel), (data, of_data) = sorted(pairs, key=lambda p: p[0].node.is_activation)
    summed = [label for label in of_kernel if label in of_data and label not in result]
    made = [label for label in of_kernel if label not in of_data and label in result]
    stacked = [label for label in of_kernel if is_stack and label in of_data and label in result]
    if not summed or not made or len(summed + made + stacked) != len(of_kernel):
        return None
    inputs, outputs = (labels[-1 if is_stack else 0] for labels in (summed, made))
    axes = of_data.index(inputs), result.index(outputs)
    return Layout(
        data, kernel, node.outputs[0], *axes, of_kernel.index(inputs), of_kernel.index(outputs)
    )


def channel_axis(node: Node, rank: int) -> int:
    """Returns the axis that the op's `data_format` gives to channels."""
    return 1 if node.attr("data_format").startswith("NC") else rank - 1
