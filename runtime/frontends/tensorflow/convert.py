"""A script: `convert.py FOLDER SCRATCH [trusted]` writes `model.onnx` in SCRATCH, or else `refusal.txt`.

TensorFlow runs parts of a SavedModel's graph when it loads one, and a graph can write files or call Python. So the
graph is checked first, and a copy is loaded from which the operators that save checkpoints have been taken out.
"""

import re
import runpy
import sys
from pathlib import Path
from typing import Any

ONNX_OPSET = 18
_SAVING = ("Save", "SaveSlices", "SaveV2", "MergeV2Checkpoints")
_HARMLESS_STATE = re.compile(
    r"""Variable(V2|Shape)?|VarHandleOp|VarIsInitializedOp|IsVariableInitialized|ReadVariableOp|DisableCopyOnRead
    |Assign\w*|Resource(Gather|Scatter)\w*|Restore(V2)?|StatefulPartitionedCall|If|Case|While|Assert|CheckNumerics
    |Random\w+|TruncatedNormal|Multinomial|TensorArray\w+|(Mutable)?HashTable\w*|LookupTable\w+|InitializeTable(V2)?""",
    re.VERBOSE,
)
"""TensorFlow marks an operator as stateful if it does more than compute. These touch only the model's own state."""
_REACHING_OUT = re.compile(r"Py(Func|Function)|File(?!name)|^Debug|Dataset|ImmutableConst|Module")
"""These call code or touch files, whether or not they are marked."""


class RefusalError(Exception):
    """The message gives the cause and the remedy."""


def _nodes(saved: Any) -> list[Any]:
    graphs = [meta.graph_def for meta in saved.meta_graphs]
    holders = [graph.node for graph in graphs] + [item.node_def for graph in graphs for item in graph.library.function]
    return [node for nodes in holders for node in nodes]


def _check_only_computes(saved: Any) -> None:
    from tensorflow.python.framework import op_def_registry

    def only_computes(op: str) -> bool:
        definition = op_def_registry.get(op)
        if definition is None:  # It is either one of the graph's own functions, or something that TensorFlow refuses.
            return True
        return not _REACHING_OUT.search(op) and (not definition.is_stateful or bool(_HARMLESS_STATE.fullmatch(op)))

    others = sorted(op for op in {node.op for node in _nodes(saved)} if not only_computes(op))
    if others:
        raise RefusalError(
            f"it has operators that can run code or reach files ({', '.join(others)}), and loading it may run them. "
            "If you trust its author, pass --trust-remote-code."
        )


def _disarmed_copy(folder: Path, scratch: Path, *, is_trusted: bool) -> tuple[Path, Any]:
    """Return the folder of a copy that cannot save checkpoints, and its graph."""
    from google.protobuf.message import DecodeError
    from tensorflow.core.protobuf import saved_model_pb2

    try:
        saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    except (DecodeError, OSError) as error:
        raise RefusalError(f"its saved_model.pb is damaged or missing ({error}). Export it again.") from error
    for node in _nodes(saved):
        if node.op in _SAVING:
            node.op = "NoOp"
            node.ClearField("input")
            node.ClearField("attr")
    if not is_trusted:
        _check_only_computes(saved)
    copy = scratch / "model"
    copy.mkdir()
    (copy / "saved_model.pb").write_bytes(saved.SerializeToString())
    for name in ("variables", "assets"):
        if (folder / name).is_dir():
            (copy / name).symlink_to(folder / name, target_is_directory=True)
    return copy, saved


def _signature(saved: Any) -> str:
    names = [name for meta in saved.meta_graphs for name in meta.signature_def if not name.startswith("__")]
    if "serving_default" in names:
        return "serving_default"
    if len(names) != 1:
        found = f"the signatures {', '.join(sorted(names))}" if names else "no signature"
        raise RefusalError(f"it has {found}. Export it again with one named serving_default.")
    return str(names[0])


def convert(folder: Path, scratch: Path, *, is_trusted: bool) -> None:
    copy, saved = _disarmed_copy(folder, scratch, is_trusted=is_trusted)
    sys.argv = ["tf2onnx", "--saved-model", str(copy), "--signature_def", _signature(saved)]
    sys.argv += ["--opset", str(ONNX_OPSET), "--output", str(scratch / "model.onnx")]
    try:
        runpy.run_module("tf2onnx.convert", run_name="__main__")
    except Exception as error:
        cause = " ".join(str(error).replace(str(copy), str(folder)).split())[:400]
        raise RefusalError(
            f"tf2onnx cannot convert it ({type(error).__name__}: {cause}). Check that the folder is whole, or export "
            "the model to ONNX yourself."
        ) from error


if __name__ == "__main__":
    try:
        convert(Path(sys.argv[1]), Path(sys.argv[2]), is_trusted=sys.argv[3:] == ["trusted"])
    except RefusalError as refusal:
        Path(sys.argv[2], "refusal.txt").write_text(str(refusal), encoding="utf-8")
