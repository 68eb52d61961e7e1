"""Device memory as a tree of devices, cores, models and kinds of memory."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from neuronscope.traces.live.reading import Instance, Process, Reading
from neuronscope.traces.vocabulary import vocabulary_of_kind
from neuronscope.viewer.top.cores_panel import instance_name

TreePath = tuple[Hashable, ...]
"""A path has one key for each level of the tree, so a parent's path is its child's without the last key."""


class MemoryNode(NamedTuple):
    path: TreePath
    name: str
    size_bytes: int | None
    starts_open: bool = False
    """Devices and cores start open, and models folded."""


class _Holder(NamedTuple):
    """A process that holds memory on a core."""

    process: Process
    size_bytes: int


def memory_tree(reading: Reading, processes: Sequence[Process]) -> Iterator[MemoryNode]:
    """Yield the nodes of the tree, each parent before its children."""
    for instance in reading.instances:
        prefix = f"{instance_name(instance)} " if len(reading.instances) > 1 else ""
        for device, holders_by_core in sorted(_holders(instance, processes).items()):
            path = ((instance.name, instance.copy, device),)
            size_bytes = sum(holder.size_bytes for holders in holders_by_core.values() for holder in holders)
            if instance.core_kind != "neuron":  # The device is its only core.
                yield MemoryNode(
                    path,
                    f"{prefix}{vocabulary_of_kind(instance.core_kind).core_tag} {device}",
                    size_bytes,
                    starts_open=True,
                )
                for holder in holders_by_core[device]:
                    yield from _model_nodes(path, holder.process, instance.first_core + device)
                continue
            yield MemoryNode(path, f"{prefix}ND {device}", size_bytes, starts_open=True)
            for core, holders in sorted(holders_by_core.items()):
                core_path = (*path, core)
                yield MemoryNode(
                    core_path, f"NC {core}", sum(holder.size_bytes for holder in holders), starts_open=True
                )
                for holder in holders:
                    yield from _model_nodes(core_path, holder.process, instance.first_core + core)


def _holders(instance: Instance, processes: Sequence[Process]) -> dict[int, dict[int, list[_Holder]]]:
    """Return who holds memory, by device and then by the core's number within the instance."""
    holders: dict[int, dict[int, list[_Holder]]] = defaultdict(lambda: defaultdict(list))
    cores_per_device = instance.cores_per_chip or instance.cores
    for process in processes:
        for global_core, use in process.cores.items():
            core = global_core - instance.first_core
            sizes_bytes = (use.memory_bytes or {}).values()
            if 0 <= core < instance.cores and any(sizes_bytes):
                holders[core // cores_per_device][core].append(_Holder(process, sum(sizes_bytes)))
    return holders


def _model_nodes(core_path: TreePath, process: Process, global_core: int) -> Iterator[MemoryNode]:
    for model in process.models:
        bytes_by_kind = model.memory_bytes.get(global_core)
        if bytes_by_kind is None:
            continue
        path = (*core_path, (process.pid, model.model_id))
        total_bytes = sum(bytes_by_kind.values()) if bytes_by_kind else None
        yield MemoryNode(path, f"{model.name} {model.model_id or ''}", total_bytes)
        for kind, size_bytes in bytes_by_kind.items():
            if size_bytes:
                yield MemoryNode((*path, kind), kind.replace("_", " "), size_bytes)
