"""Readings under the metric names of AWS's neuron-monitor-prometheus.py, so that its Grafana dashboards work."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from neuronscope.traces.errors import InputError
from neuronscope.traces.live.monitor_writer import device_memory, monitor_report
from neuronscope.traces.live.reading import Reading, added

LOOPBACK = "127.0.0.1"
_Sample = tuple[str, Mapping[str, object], float | None]
_COUNTERS = ("execution_status_total", "execution_errors_total")


class Exporter:
    def __init__(self) -> None:
        self._samples: list[_Sample] = []
        self._errors: dict[int | None, Counter[str]] = {}

    def update(self, reading: Reading) -> None:
        self._errors = {
            item.pid: Counter(added([self._errors.get(item.pid), item.errors])) for item in reading.processes
        }
        instance_type = (reading.instances[0].name if reading.instances else None) or ""
        shared = dict.fromkeys(("instance_name", "availability_zone", "region", "subnet_id"), "")
        shared |= {"instance_id": reading.origin, "instance_type": instance_type}
        self._samples = [(name, {**shared, **labels}, value) for name, labels, value in self._measure(reading)]

    def _measure(self, reading: Reading) -> Iterator[_Sample]:
        hardware = monitor_report(reading)["neuron_hardware_info"]
        yield "instance_info", {}, 1
        yield (
            "neuron_hardware_info",
            {
                key: hardware[key] or ""
                for key in ("neuron_device_count", "neuron_device_memory_size", "neuroncore_per_device_count")
            },
            1,
        )
        yield "system_vcpu_count", {}, reading.cpu_count
        yield from (
            (f"system_{name}", {}, size) for name, size in (reading.host_bytes or {}).items() if name.isidentifier()
        )
        yield from (
            ("system_vcpu_usage_ratio", {"usage_type": mode}, (reading.cpu_shares or {}).get(mode))
            for mode in ("user", "system")
        )
        tags = Counter(process.tag for process in reading.processes)
        for process in reading.processes:
            tag: dict[str, object] = {
                "runtime_tag": process.tag if tags[process.tag] == 1 else f"{process.tag}-{process.pid}"
            }
            for core, use in process.cores.items():
                yield "neuroncore_utilization_ratio", tag | {"neuroncore": core}, use.utilization
                place = tag | {"neuroncore": core, "memory_location": "None"}
                yield from (
                    (f"neuroncore_memory_usage_{kind}", place, size)
                    for kind, size in device_memory(use.memory_bytes).items()
                )
            for location, kinds in (
                ("host", process.host_bytes),
                ("neuron_device", added(use.memory_bytes for use in process.cores.values())),
            ):
                yield (
                    "neuron_runtime_memory_used_bytes",
                    tag | {"memory_location": location},
                    None if kinds is None else sum(kinds.values()),
                )
            for name, label, values in (
                ("execution_status_total", "status_type", process.totals),
                ("execution_errors_total", "error_type", self._errors[process.pid]),
                (
                    "execution_latency_seconds",
                    "percentile",
                    {f"p{key}": value for key, value in (process.latency_s or {}).items()},
                ),
                ("neuron_runtime_vcpu_usage_ratio", "usage_type", process.cpu_shares),
            ):
                yield from ((name, tag | {label: key}, value) for key, value in (values or {}).items())

    def collect(self) -> Iterator[Any]:
        """What is unknown has no sample."""
        from prometheus_client.core import Metric

        families: dict[str, Metric] = {}
        for name, labels, value in self._samples:
            if value is not None:
                kind = ("counter", name.removesuffix("_total")) if name in _COUNTERS else ("gauge", name)
                family = families.setdefault(name, Metric(kind[1], name.replace("_", " "), kind[0]))
                family.add_sample(name, {key: str(label) for key, label in labels.items()}, value)
        yield from families.values()

    def serve(self, address: str) -> str:
        """Gives the address that it listens on."""
        host, _, port = address.rpartition(":")
        if not (port.isdecimal() and int(port) < 2**16):
            raise InputError(
                f"--prometheus takes a port, or an address and a port, as in 8000 or 0.0.0.0:8000; not '{address}'."
            )
        try:
            from prometheus_client import CollectorRegistry, start_http_server
        except ImportError as error:
            raise InputError("--prometheus needs another package. Run `pip install prometheus-client`.") from error
        registry = CollectorRegistry()
        registry.register(self)
        try:
            server, _ = start_http_server(int(port), host.strip("[]") or LOOPBACK, registry)
        except OSError as error:
            raise InputError(f"Cannot listen on {address}: {error.strerror}. Choose another port.") from error
        return f"http://{host or LOOPBACK}:{server.server_port}/metrics"
