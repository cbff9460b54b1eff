"""Finds the ops of a SavedModel that would write a file, or reach outside the model's folder."""

import os
import pathlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from morphtools._util import files, tf_internals

NodeDef: TypeAlias = tf.compat.v1.NodeDef
# A function that is called, and the positions of its arguments that are paths of the model's own.
_Call = tuple[str, frozenset[int]]

_NEVER_SAFE = re.compile(
    r"WriteFile|(Create|Write)\w*Summary\w*|ImportEvent|Save\w*|MergeV2Checkpoints|DistributedSave"
    r"|\w*Snapshot\w+|\w*DatasetToTFRecord|CacheDataset\w*|DumpTensor|CalibrationStatisticsSaver"
    r"|Debug(Identity|NanCount|NumericSummary)\w*|StoreMinibatchStatisticsInFdo"
    # These read from paths that cannot be followed, or run a graph that is only a string here.
    r"|ReaderRead\w*|RecordInput|Skipgram\w*|ImmutableConst|LoadDataset|\w*SqlDataset"
    r"|GenerateVocabRemapping|DatasetFromGraph|DeserializeIterator"
    # Other machines, devices and the process itself.
    r"|Rpc\w*|RemoteCall|DataServiceDataset\w*|RegisterDataset\w*|FileSystemSetConfiguration"
    r"|(Configure|Shutdown)\w*TPU\w*|Abort",
    re.IGNORECASE,
)
# These take a path as their first input, or after a table.
_READER = re.compile(
    r"ReadFile|Restore(Slice|V2)?|LoadAndRemapMatrix|\w*MatchingFiles\w*"
    r"|InitializeTableFromTextFile\w*|\w*(CSV|FixedLengthRecord|LMDB|TextLine|TFRecord)Dataset\w*",
    re.IGNORECASE,
)
# Attributes that can name a file, each with its values that do not.
_NO_FILE = {
    "debug_ops_spec": rb"",
    "descriptor_source": rb"local://|bytes://.*",
    "output_stream": rb"std(out|err)|log\(\w+\)",
    "vocab_file": rb"",
}
_TAKES_SUCH_ATTRIBUTE = re.compile(
    r"Print(V2)?|(De|En)codeProto\w*|FixedUnigramCandidateSampler|Copy(Host)?", re.IGNORECASE
)
_SOURCES = ("Const", "Placeholder", "PlaceholderWithDefault")


def can_reach_outside(name: str) -> bool:
    """Returns whether an op, or the function of its name, can do so with some arguments."""
    patterns = _NEVER_SAFE, _READER, _TAKES_SUCH_ATTRIBUTE
    return any(each.fullmatch(name.replace("_", "")) for each in patterns)


def is_inside(path: str | os.PathLike[str], folder: pathlib.Path) -> bool:
    """Returns whether a path leads into a model's folder, once its links are followed."""
    # In a cache such as Hugging Face's, every file is a link into one folder of blobs.
    mains = (folder / name for name in ("saved_model.pb", "config.json"))
    homes = folder.resolve(), *(each.resolve().parent for each in mains if each.is_symlink())
    real = pathlib.Path(os.path.realpath(path))
    return not files.is_remote(path) and any(map(real.is_relative_to, homes))


def risks(folder: pathlib.Path) -> Iterator[str]:
    """Describes each such op that loading the model, or calling any function of it, could run."""
    for graph in tf_internals.meta_graphs(str(folder)):
        scan = _Scan(folder)
        library = graph.graph_def.library
        functions = {each.signature.name: each for each in library.function}
        if graph.HasField("object_graph_def"):
            scan.objects(graph, functions)
        else:
            scan.top_level(graph)
        # TensorFlow calls these by itself: gradients, and other implementations of a function.
        implicit = [
            each.gradient_func for each in (*library.gradient, *library.registered_gradients)
        ]
        implicit += [name for name, each in functions.items() if "api_implements" in each.attr]
        scan.calls += [(name, frozenset()) for name in implicit]
        scan.follow_calls(functions)
        yield from scan.risks


class _Scan:
    """Follows the paths of a model's own files through its graphs, to the ops that read them."""

    def __init__(self, folder: pathlib.Path) -> None:
        self._folder = folder
        self.calls: list[_Call] = []
        self.risks: list[str] = []

    def objects(self, graph: Any, functions: dict[str, Any]) -> None:
        """Starts from the functions of a TF2 model, whose captures are their last arguments."""
        objects = graph.object_graph_def
        assets = {
            index
            for index, node in enumerate(objects.nodes)
            if node.HasField("asset")
            and not node.children
            and self._is_own(graph.asset_file_def[node.asset.asset_file_def_index])
        }
        names = set(objects.concrete_functions)
        for node in objects.nodes:
            names.update(node.function.concrete_functions)
            names.add(node.bare_concrete_function.concrete_function_name)
        for name in names & functions.keys():
            captures = objects.concrete_functions[name].bound_inputs
            first = len(functions[name].signature.input_arg) - len(captures)
            own = (index for index, node in enumerate(captures, first) if node in assets)
            self.calls.append((name, frozenset(own)))

    def top_level(self, graph: Any) -> None:
        """Starts from what the loader of a TF1 model runs, each part with what it is fed."""
        nodes, saver = {node.name: node for node in graph.graph_def.node}, graph.saver_def
        assets, initializers, outputs = tf_internals.v1_entry_points(graph)
        for ends, fed in (
            ([saver.restore_op_name], [saver.filename_tensor_name]),
            (initializers, [each.tensor_info.name for each in assets if self._is_own(each)]),
            (outputs, []),
        ):
            sources = (nodes[name] for name in map(_node_name, fed) if name in nodes)
            self._visit(_ancestors(ends, nodes), {n.name for n in sources if n.op in _SOURCES})

    def follow_calls(self, functions: dict[str, Any]) -> None:
        """An argument is one of the model's paths only if it is that in every call."""
        visited: dict[str, frozenset[int]] = {}
        while self.calls:
            name, own = self.calls.pop()
            own &= visited.get(name, own)
            if name in functions and own != visited.get(name):
                visited[name], function = own, functions[name]
                arguments = enumerate(function.signature.input_arg)
                self._visit(function.node_def, {arg.name for at, arg in arguments if at in own})

    def _visit(self, nodes: Sequence[NodeDef], own_paths: set[str]) -> None:
        by_name = {node.name: node for node in nodes}

        def is_own(tensor: str) -> bool:
            name, seen = _node_name(tensor), set()
            while name in by_name and by_name[name].op == "Identity" and name not in seen:
                seen.add(name)
                name = _node_name(by_name[name].input[0])
            if name in own_paths or name not in by_name or by_name[name].op != "Const":
                return name in own_paths
            value = by_name[name].attr["value"].tensor
            paths = [] if value.tensor_content else list(map(os.fsdecode, value.string_val))
            return bool(paths) and all("\0" not in p and is_inside(p, self._folder) for p in paths)

        for node in nodes:
            is_unsafe = _NEVER_SAFE.fullmatch(node.op) or _names_a_file(node)
            if _READER.fullmatch(node.op):
                is_unsafe = not is_own(node.input["Table" in node.op])
            if is_unsafe:
                self.risks.append(f"the op {node.op}")
            inputs = node.input if node.op in tf_internals.CALL_OPS else ()
            own = frozenset(index for index, tensor in enumerate(inputs) if is_own(tensor))
            self.calls += [(name, own) for name in (node.op, *_functions_in(node.attr.values()))]

    def _is_own(self, asset: Any) -> bool:
        return is_inside(self._folder / "assets" / asset.filename, self._folder)


def _names_a_file(node: NodeDef) -> bool:
    for key in _NO_FILE.keys() & node.attr if _TAKES_SUCH_ATTRIBUTE.fullmatch(node.op) else ():
        if node.attr[key].list.s or not re.fullmatch(_NO_FILE[key], node.attr[key].s, re.DOTALL):
            return True
    return False


def _functions_in(attributes: Iterable[tf.compat.v1.AttrValue]) -> Iterator[str]:
    for attribute in attributes:
        for function in (attribute.func, *attribute.list.func):
            if function.name:
                yield function.name
                yield from _functions_in(function.attr.values())


def _ancestors(ends: Iterable[str], nodes: dict[str, NodeDef]) -> list[NodeDef]:
    found, stack = {}, list(ends)
    while stack:
        if (name := _node_name(stack.pop())) in nodes and name not in found:
            found[name] = nodes[name]
            stack += nodes[name].input
    return list(found.values())


def _node_name(tensor: str) -> str:
    return tensor.removeprefix("^").partition(":")[0]
