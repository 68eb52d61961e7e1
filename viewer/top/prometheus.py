"""Serve readings under the metric names of AWS's neuron-monitor-prometheus.py, so that its Grafana dashboards work."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from neuronscope.traces.errors import InputError
from neuronscope.traces.live.monitor_writer import device_memory, monitor_report
from neuronscope.traces.live.reading import HARDWARE_GROUP, Process, Reading, added, cpu_share

LOOPBACK = "127.0.0.1"
_COUNTER_METRICS = ("execution_status_total", "execution_errors_total", "hardware_ecc_events_total")
_HARDWARE_LABELS = ("neuron_device_count", "neuron_device_memory_size", "neuroncore_per_device_count")


class _Sample(NamedTuple):
    metric: str
    labels: Mapping[str, object]
    value: float | None
    """An unknown value is None, and is not served."""

    def with_labels(self, labels: Mapping[str, object]) -> "_Sample":
        return self._replace(labels={**labels, **self.labels})


def _instance_labels(reading: Reading) -> dict[str, str]:
    """Return the labels that every sample has. Those that only EC2 could fill are empty."""
    instance_type = reading.instances[0].name if reading.instances else None
    return {
        "instance_name": "",
        "availability_zone": "",
        "region": "",
        "subnet_id": "",
        "instance_id": reading.origin,
        "instance_type": instance_type or "",
    }


def _machine_samples(reading: Reading) -> Iterator[_Sample]:
    hardware = monitor_report(reading)[HARDWARE_GROUP]
    yield _Sample("instance_info", {}, 1)
    if not hardware["error"]:
        yield _Sample("neuron_hardware_info", {label: hardware[label] or "" for label in _HARDWARE_LABELS}, 1)
    yield _Sample("system_vcpu_count", {}, reading.cpu_count)
    for name, size_bytes in (reading.host_bytes or {}).items():
        if name.isidentifier():  # A stream may hold names that no metric can have.
            yield _Sample(f"system_{name}", {}, size_bytes)
    for mode in ("user", "system"):
        yield _Sample("system_vcpu_usage_ratio", {"usage_type": mode}, cpu_share(reading.cpu_shares, mode))
    for chip, events in reading.ecc_totals.items():
        for kind, count in events.items():
            yield _Sample("hardware_ecc_events_total", {"neuron_device_index": chip, "event_type": kind}, count)


def _process_samples(process: Process) -> Iterator[_Sample]:
    for core, use in process.cores.items():
        yield _Sample("neuroncore_utilization_ratio", {"neuroncore": core}, use.utilization)
        labels = {"neuroncore": core, "memory_location": "None"}
        for kind, size_bytes in device_memory(use.memory_bytes).items():
            yield _Sample(f"neuroncore_memory_usage_{kind}", labels, size_bytes)

    yield _memory_sample("host", process.host_bytes)
    yield _memory_sample("neuron_device", added(use.memory_bytes for use in process.cores.values()))

    for outcome, count in (process.totals or {}).items():
        yield _Sample("execution_status_total", {"status_type": outcome}, count)
    for error, count in (process.error_totals or {}).items():
        yield _Sample("execution_errors_total", {"error_type": error}, count)
    for percentile, latency_s in (process.latency_s or {}).items():
        yield _Sample("execution_latency_seconds", {"percentile": f"p{percentile}"}, latency_s)
    for mode, share in (process.cpu_shares or {}).items():
        yield _Sample("neuron_runtime_vcpu_usage_ratio", {"usage_type": mode}, share)


def _memory_sample(location: str, bytes_by_kind: Mapping[str, int] | None) -> _Sample:
    total_bytes = None if bytes_by_kind is None else sum(bytes_by_kind.values())
    return _Sample("neuron_runtime_memory_used_bytes", {"memory_location": location}, total_bytes)


def _metric_family(metric: str) -> Any:
    from prometheus_client.core import Metric

    description = metric.replace("_", " ")
    if metric in _COUNTER_METRICS:
        return Metric(metric.removesuffix("_total"), description, "counter")
    return Metric(metric, description, "gauge")


class Exporter:
    """A Prometheus collector that serves the newest reading that it was given."""

    def __init__(self) -> None:
        self._samples: list[_Sample] = []

    def update(self, reading: Reading) -> None:
        instance_labels = _instance_labels(reading)
        self._samples = [sample.with_labels(instance_labels) for sample in self._samples_of(reading)]

    def _samples_of(self, reading: Reading) -> Iterator[_Sample]:
        yield from _machine_samples(reading)
        tag_counts = Counter(process.tag for process in reading.processes)
        for process in reading.processes:
            unique_tag = process.tag if tag_counts[process.tag] == 1 else f"{process.tag}-{process.pid}"
            for sample in _process_samples(process):
                yield sample.with_labels({"runtime_tag": unique_tag})

    def collect(self) -> Iterator[Any]:
        """Yield the families of metrics. The Prometheus client calls this for each request."""
        families = {}
        for sample in self._samples:
            if sample.value is None:
                continue
            if sample.metric not in families:
                families[sample.metric] = _metric_family(sample.metric)
            labels = {name: str(value) for name, value in sample.labels.items()}
            families[sample.metric].add_sample(sample.metric, labels, sample.value)
        yield from families.values()

    def serve(self, address: str) -> str:
        """Start a server in the background, and return the URL of its metrics."""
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
