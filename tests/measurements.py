"""Small files in the formats of other profilers, written into the current folder."""

import json
from pathlib import Path

import pandas as pd

from helpers import AWKWARD_NAME


def event(category, name, start_us, duration_us, thread=1, **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": 1,
        "tid": thread,
        "ts": start_us,
        "dur": duration_us,
        "args": args,
    }


def shapes(*dims):
    return {"Input Dims": list(dims), "Input type": ["float"] * len(dims)}


def launch(number, at_us, name, start_us, duration_us):
    return [
        event("cuda_runtime", "cudaLaunchKernel", at_us, 1, correlation=number),
        event("kernel", name, start_us, duration_us, thread=7, correlation=number, device=0),
    ]


def gpu_trace(gpu="NVIDIA A100-SXM4-40GB"):
    events = [
        event("user_annotation", AWKWARD_NAME, 0, 40),
        event("cpu_op", "aten::linear", 0, 10),
        event("cpu_op", "aten::mm", 1, 8, **shapes([1024, 2048], [2048, 512])),
        *launch(1, 2, "sm80_gemm_tf32f32", 100, 30),
        event("cpu_op", "aten::relu", 10, 10, **shapes([1024, 512])),
        event("cpu_op", "aten::clamp_min", 11, 8, **shapes([1024, 512])),
        *launch(2, 12, "elementwise", 130, 10),
        event("cpu_op", "mine::odd", 20, 10, **shapes([3])),
        *launch(3, 22, "odd", 150, 10),
        *launch(4, 50, "ncclKernel_AllReduce(int)", 120, 80),
    ]
    Path("gpu.json").write_text(json.dumps({"deviceProperties": [{"id": 0, "name": gpu}], "traceEvents": events}))
    return "gpu.json"


METRICS = {
    "total_time": 0.001,
    "instance_type": "trn1.2xlarge",
    "model_flops": 0,
    "hardware_flops": 5 * 10**9,
    "transpose_flops": 10**9,
    "hbm_read_bytes": 10**8,
    "hbm_write_bytes": 36 * 10**6,
    "tensor_engine_active_time": 0.0002,
    "dma_active_time_percent": 0.9,
}


def aws_summary():
    Path("summary.json").write_text(json.dumps({"n_" + "0" * 40: METRICS}))
    return "summary.json"


def aws_parquet():
    first, second = "Net[0]/Linear[1]/aten.addmm", "Net[0]/ReLU[2]/aten.relu"
    columns = ["start_ts", "end_ts", "engine", "layer", "raw_flops", "hbm_read_bytes"]
    tables = {
        "Summary": [METRICS | {"total_time": 1e-6}],
        "Metadata": [{"profile_schema_version": "7.4.0"}],
        "Instruction_0": pd.DataFrame(
            [(100, 300, "Tensor", first, 4000, 10), (200, 400, "tensor", first, 4000, 10)], columns=columns
        ),
        "Instruction_1": pd.DataFrame(
            [
                (350, 450, "Vector", first, None, None),
                (500, 600, "ACT", second, None, None),
                (0, 900, "Sync", "", None, None),
            ],
            columns=columns,
        ),
        "DmaPacketAggregated": [{"start_ts": 0, "end_ts": 150}],
    }
    Path("export").mkdir()
    for name, rows in tables.items():
        pd.DataFrame(rows).to_parquet(f"export/{name}.parquet")
    return "export"
