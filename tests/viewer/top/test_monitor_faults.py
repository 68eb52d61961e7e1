"""What `neuron-top -` makes of a real monitor's errors and hardware counters."""

import io
import json

import pytest

from neuronscope.traces.errors import FileError
from neuronscope.traces.live.monitor_reader import parse_report
from neuronscope.traces.live.monitor_stream import read_stream
from neuronscope.traces.live.monitor_writer import monitor_report
from neuronscope.viewer.terminal.blocks import make_console
from neuronscope.viewer.top.plain_report import plain_report
from neuronscope.viewer.top.prometheus import Exporter

HARDWARE = {"neuron_device_count": 1, "neuroncore_per_device_count": 2, "error": ""}


def report(*processes, hardware=HARDWARE, **system):
    return {"neuron_runtime_data": list(processes), "system_data": system, "neuron_hardware_info": hardware}


def process(pid, percents, group_error="", error="", **groups):
    cores = {str(core): {"neuroncore_utilization": percent} for core, percent in enumerate(percents)}
    counters = {"neuroncores_in_use": cores, "error": group_error}
    return {"pid": pid, "error": error, "report": {"neuroncore_counters": counters, **groups}}


def last_reading(*reports):
    return list(read_stream(io.BytesIO("\n".join(map(json.dumps, reports)).encode())))[-1]


def screen(reading):
    console = make_console(file=io.StringIO())
    console.print(plain_report(reading, 110))
    return " ".join(console.file.getvalue().split())


def exported(reading, metric, *labels):
    exporter = Exporter()
    exporter.update(reading)
    samples = [sample for family in exporter.collect() for sample in family.samples if sample.name == metric]
    return {"/".join(sample.labels[label] for label in labels): sample.value for sample in samples}


def test_a_dead_driver_does_not_look_idle():
    reading = last_reading(report(hardware={"neuron_device_count": 0, "error": "no driver\x1b[2J"}))

    assert "its cores are unknown Executions unknown errors: unknown" in screen(reading)
    assert "Failed neuron_hardware_info: no driver\\x1b[2J" in screen(reading)
    assert monitor_report(reading)["neuron_hardware_info"]["error"] == "no driver\x1b[2J"
    assert exported(reading, "neuron_hardware_info") == {}


@pytest.mark.parametrize(
    ("failure", "words"), [("group_error", "neuroncore_counters of 7: timed out"), ("error", "process 7: timed out")]
)
def test_the_cores_of_a_failed_process_are_unknown_though_another_lists_them_as_idle(failure, words):
    reading = last_reading(report(process(7, [0, 0], **{failure: "timed out"}), process(8, [0, 60])))

    assert ("60%" in screen(reading), "0.0%" in screen(reading), words in screen(reading)) == (True, False, True)
    assert set(exported(reading, "neuroncore_utilization_ratio", "runtime_tag")) == {"8"}
    assert parse_report(monitor_report(reading)).processes[0].failures == reading.processes[0].failures


def test_ecc_events_are_added_up_and_outlast_a_failed_period():
    def counters(error=""):
        quiet = {"neuron_device_index": 0, "mem_ecc_uncorrected": 0, "sram_ecc_corrected": 0}
        faulty = {"neuron_device_index": 3, "mem_ecc_uncorrected": 1, "sram_ecc_corrected": 5}
        return report(neuron_hw_counters={"neuron_devices": [quiet, faulty], "error": error})

    reading = last_reading(counters(), "broken", counters(), counters("busy"))
    events = exported(reading, "hardware_ecc_events_total", "neuron_device_index", "event_type")
    passed_on = monitor_report(last_reading(counters()))["system_data"]["neuron_hw_counters"]

    assert "ECC events 2 uncorrected in HBM (ND 3); 10 corrected in SRAM (ND 3)" in screen(reading)
    assert (events["3/mem_ecc_uncorrected"], events["0/mem_ecc_uncorrected"]) == (2, 0)
    assert passed_on["neuron_devices"] == counters()["system_data"]["neuron_hw_counters"]["neuron_devices"]


def test_the_causes_of_errors_are_shown_and_keep_rising_past_a_broken_line():
    stats = {"execution_summary": {"completed": 9, "timed_out": 1}, "error_summary": {"hardware": 1, "model": 0}}
    failing = report(process(7, [50], execution_stats=stats))
    reading = last_reading(failing, "broken", failing)

    assert "errors: 2 timed out; by cause: 2 hardware" in screen(reading)
    assert exported(reading, "execution_errors_total", "error_type") == {"hardware": 2, "model": 0}


def test_host_cpu_is_counted_as_awss_script_counts_it():
    usage = {"user": 20, "nice": 5, "system": 10, "io_wait": 8, "irq": 4, "soft_irq": 2, "idle": 51}
    reading = last_reading(report(vcpu_usage={"average_usage": usage}))
    ratios = exported(reading, "system_vcpu_usage_ratio", "usage_type")

    assert "machine 25% user, 24% system" in screen(reading)
    assert ratios == pytest.approx({"user": 0.20 + 0.05, "system": 0.10 + 0.08 + 0.04 + 0.02})


@pytest.mark.parametrize(
    "data", [b"", b"command not found\n", b'{"name": 1}\n', b'{\n "system_data": {', b"y\n" * 9999], ids=len
)
def test_a_stream_without_a_report_is_an_error(data):
    with pytest.raises(FileError, match="neuron-monitor"):
        next(read_stream(io.BytesIO(data)))
