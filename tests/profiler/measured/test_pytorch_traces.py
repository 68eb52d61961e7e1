"""What is built on the kernels of a PyTorch profiler trace: steps, passes, collectives, ranks, kinds and memory."""

import json
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

import neuronscope
from measurements import event, gpu_trace, launch, shapes
from neuronscope.profiler.analysis.tables import Analysis
from neuronscope.profiler.measured.gpus import recognise
from neuronscope.profiler.measured.kernel_kinds import infer
from neuronscope.profiler.measured.kineto import Gpu
from neuronscope.profiler.measured.open_file import open_trace
from neuronscope.runtime.hardware.catalog import read_data
from neuronscope.traces.store import save_trace
from neuronscope.traces.units import GIB
from neuronscope.viewer.top.plots.timeline import draw_timeline

A100 = [{"id": 0, "name": "NVIDIA A100-SXM4-40GB"}]
PRODUCT = shapes([2, 8], [8, 4])
PRODUCT_FLOPS = 2 * 2 * 8 * 4


def saved(events, name="trace.json", **keys):
    Path(name).write_text(json.dumps({"traceEvents": events, **keys}))
    return name


def document_of(path):
    return json.loads(Analysis(open_trace(path)).to_json())


def notes_of(path):
    return " ".join(map(str, open_trace(path).manifest.programs[0].notes))


def one_kernel(op, inputs, kernel="kernel", duration_us=10):
    return saved([event("cpu_op", op, 0, 10, **inputs), *launch(1, 2, kernel, 20, duration_us)], deviceProperties=A100)


def training_steps():
    """Three steps of 100, 300 and 200 us, and the empty one that the last call of step() opens."""
    events = [event("user_annotation", "ProfilerStep#3", 600, 1)]
    for step, (start, length) in enumerate([(0, 100), (100, 300), (400, 200)]):
        sequence = {"Sequence number": step}
        events += [
            event("user_annotation", f"ProfilerStep#{step}", start, length),
            event("user_annotation", "## forward ##", start + 1, 20),
            event("python_function", "nn.Module: Linear_0", start + 2, 10),
            event("cpu_op", "aten::mm", start + 3, 8, **PRODUCT, **sequence),
            *launch(10 * step + 1, start + 4, "gemm", start + 10, 10),
            event("user_annotation", "## backward ##", start + 30, 30),
            event("cpu_op", "autograd::engine::evaluate_function: MmBackward0", start + 31, 20, thread=2, **sequence),
            event("cpu_op", "aten::mm", start + 32, 8, thread=2, **PRODUCT),
            event("cuda_runtime", "cudaLaunchKernel", start + 33, 1, thread=2, correlation=10 * step + 2),
            event("kernel", "gemm", start + 40, 20, thread=7, correlation=10 * step + 2, device=0),
            event("user_annotation", "Optimizer.step#SGD.step", start + 70, 10),
            *launch(10 * step + 3, start + 71, "multi_tensor_apply_kernel<float>", start + 75, 5),
        ]
    return saved(events, deviceProperties=A100)


def test_the_typical_step_leads_and_survives_saving(cli):
    neuronscope.load(training_steps()).save("steps.nstrace")
    document = document_of("steps.nstrace")

    assert [(step["name"][-2:], step["duration_s"], step["busy_s"]) for step in document["steps"]] == [
        ("#0", 100e-6, 35e-6),
        ("#1", 300e-6, 35e-6),
        ("#2", 200e-6, 35e-6),
        ("#3", 1e-6, 0),
    ]
    text = cli("view", "steps.nstrace", "--output-format", "summary-text").out
    assert "200 µs a step: the median of 3, from 100 µs to 300 µs." in text


def test_steps_are_marked_on_every_timeline(browser):
    run = neuronscope.load(training_steps())
    run.export_html("steps.html")
    run.export_chrome_trace("chrome.json")
    page = browser.new_page()
    page.goto(Path("steps.html").resolve().as_uri())

    assert page.locator("#timeline .annotation-text").all_text_contents() == ["#0 100 µs", "#1 300 µs", "#2 200 µs"]
    assert "ProfilerStep#2" in Path("chrome.json").read_text()
    assert "│#1" in str(draw_timeline(Analysis(open_trace("trace.json")).main, 0, 500_000, width=80, height=20)[1])


def test_recordings_of_different_lengths_are_compared_by_their_mean_step(cli):
    def recording(steps, step_us):
        marks = [event("user_annotation", f"ProfilerStep#{n}", n * step_us, step_us) for n in range(steps)]
        work = [event("cpu_op", "aten::mm", n * step_us, step_us, **PRODUCT) for n in range(steps)]
        return saved([*marks, *work], f"{steps}.json")

    long_and_fast, short_and_slow = recording(5, 100), recording(2, 150)
    document = cli("diff", long_and_fast, short_and_slow, "--json").json()
    failed = cli("diff", long_and_fast, short_and_slow, "--fail-above", "10%", status=1)

    assert (document["latency_change"], document["ops"][0]["change_s"]) == pytest.approx((0.5, 50e-6))
    assert document["before"]["summary"]["model_flops"] == document["after"]["summary"]["model_flops"] == PRODUCT_FLOPS
    assert "The mean step is 50% higher, 100 µs to 150 µs" in failed.out


def test_a_stored_trace_that_has_only_the_number_of_its_steps_is_not_taken_for_one_step(cli):
    trace = open_trace(training_steps())
    measured = replace(trace.manifest.programs[0].measured, steps=3, marked_steps=())
    save_trace(trace.with_program(measured=measured), "old.nstrace")

    shown = cli("diff", one_kernel("aten::mm", PRODUCT), "old.nstrace").out

    assert "A holds 1 step, and B 3." in " ".join(shown.split())


def test_a_diff_says_when_mfu_leaves_out_matmuls(cli):
    counted = Path(one_kernel("aten::mm", PRODUCT)).rename("counted.json")
    compiled = one_kernel("CompiledFunction", {}, kernel="volta_sgemm_128x64_nn")

    assert "MFU of matmuls with shapes" in cli("diff", counted, compiled).out
    assert "with shapes" not in cli("diff", counted, counted).out


def test_a_recording_is_as_long_as_its_steps():
    path = saved([event("user_annotation", "ProfilerStep#0", 0, 1000), event("cpu_op", "aten::mm", 900, 50, **PRODUCT)])

    assert neuronscope.load(path).summary.latency_s == 1000e-6


def test_a_device_that_mostly_idles_is_said_to(cli):
    kernels = [*launch(1, 1, "relu_kernel", 100, 10), *launch(2, 2, "relu_kernel", 190, 10)]
    text = cli("view", saved([event("cpu_op", "aten::relu", 0, 5), *kernels]), "--output-format", "summary-text").out

    assert "200 µs recorded; the device is busy for 20.0 µs of it." in text
    assert "It is idle for 80%" in text
    assert "idle (80.0 µs)" in text


def test_without_a_roof_a_matmul_has_its_rate_and_the_headline_says_what_is_unknown(cli):
    events = [event("cpu_op", "aten::mm", 0, 8, **PRODUCT), event("cpu_op", "aten::copy_", 8, 2, **shapes([4], [4]))]
    text = cli("view", saved(events), "--output-format", "summary-text").out

    assert "20% of the device's time is memory-bound. The bound of 80% is unknown." in text
    assert "128 FLOP at 16.0 MFLOP/s" in text


def test_copies_from_the_host_are_told_from_the_devices_own_traffic():
    def with_copy(name):
        return saved([*launch(1, 0, "gemm", 0, 10), event("gpu_memcpy", name, 10, 30, device=0)])

    assert "30.0 µs of the memory-bound time is copies" in notes_of(with_copy("Memcpy HtoD (Pageable -> Device)"))
    assert "is copies" not in notes_of(with_copy("Memcpy DtoD (Device -> Device)"))


def test_a_trace_with_shapes_is_not_told_to_record_them():
    assert "record_shapes" not in notes_of(saved([event("user_annotation", "gloo:all_reduce", 0, 9, **shapes([4]))]))
    notes = notes_of(saved([event("cpu_op", "aten::mm", 0, 10, **PRODUCT), *launch(1, 15, "graph", 20, 10)]))

    assert "record_shapes" not in notes
    assert "none of its work could be tied" in notes


def test_a_cpus_peak_memory_says_what_it_leaves_out():
    allocation = event("cpu_instant_event", "[memory]", 1, 0, Bytes=64) | {"ph": "i"}

    assert "such as the weights" in notes_of(saved([event("cpu_op", "aten::relu", 0, 5), allocation]))


def test_a_list_without_events_is_not_taken_for_a_trace(cli):
    Path("devices.json").write_text('[{"neuron_device": 0}]')

    assert "Name one of those" in " ".join(cli("view", "devices.json", status=2).err.split())


def test_steps_that_end_before_their_work_are_a_warning():
    path = saved([event("user_annotation", "ProfilerStep#0", 0, 10), *launch(1, 2, "gemm", 5, 500)])

    assert "the steps look too short" in notes_of(path)


def test_like_layers_fold_although_the_profiler_numbers_their_modules_throughout():
    events = []
    for number in range(4):
        start = 100 * number
        if number % 2 == 0:
            events.append(event("python_function", f"nn.Module: Block_{number // 2}", start, 190))
        events.append(event("python_function", f"nn.Module: Linear_{number}", start + 1, 50))
        events.append(event("cpu_op", "aten::mm", start + 2, 10, **shapes([2, 8], [8, 4 + number % 2])))
    groups = Analysis(open_trace(saved(events))).main.groups.query("op == 'aten.mm'")

    assert groups.set_index("module")["count"].to_dict() == {"Block.*.Linear.{0,2}": 2, "Block.*.Linear.{1,3}": 2}


def test_the_backward_pass_is_kept_apart_from_its_module():
    times_s = neuronscope.load(training_steps()).ops.groupby(["step_part", "module"])["time_s"].sum()

    assert times_s.to_dict() == pytest.approx(
        {
            ("forward", "## forward ##.Linear.0"): 3 * 10e-6,
            ("backward", "## backward ##.Linear.0"): 3 * 20e-6,
            ("optimizer", "Optimizer.step#SGD.step"): 3 * 5e-6,
        }
    )


@pytest.mark.parametrize(
    ("runtime", "device"),
    [
        ("xpu_runtime", "kernel"),
        ("privateuse1_runtime", "kernel"),
        ("mtia_runtime", "mtia_ccp_events"),
        (None, "kernel"),
    ],
)
def test_other_accelerators_are_tied_by_their_launch_or_their_external_id(runtime, device):
    events = [
        event("cpu_op", "aten::mm", 0, 10, **PRODUCT, **{"External id": 1}),
        event(device, "work", 20, 900, thread=3, correlation=7, **({} if runtime else {"External id": 1})),
    ]
    if runtime:
        events.append(event(runtime, "launch", 2, 4, correlation=7))
    document = document_of(saved(events, deviceProperties=[{"id": 0, "name": "Other"}]))

    assert (document["instance"], document["ops"][0]["op"], document["ops"][0]["time_s"]) == ("Other", "aten.mm", 9e-4)


def test_an_external_id_that_only_repeats_the_correlation_ties_nothing():
    events = [
        event("cpu_op", "aten::relu", 0, 10, **{"External id": 6}),
        event("cuda_runtime", "cudaLaunchKernel", 2, 1, correlation=5),
        *(event("kernel", "work", 10 * n, 5, thread=7, correlation=n, **{"External id": n}) for n in (5, 6)),
    ]

    assert "1 of 2 kernels" in notes_of(saved(events))


@pytest.mark.parametrize(
    ("unread", "words"),
    [
        (event("npu_task", "work", 20, 900) | {"pid": 9}, "npu_task (1 event, 900 µs)"),
        (event("privateuse1_runtime", "nrt_execute", 20, 900), "All times are the host's"),
    ],
)
def test_a_host_whose_device_cannot_be_read_is_not_called_a_cpu(unread, words):
    document = document_of(saved([event("cpu_op", "aten::mm", 0, 10, **PRODUCT), unread]))

    assert document["instance"] == "the host of an accelerator"
    assert words in " ".join(document["notes"])


def test_a_gloo_collective_is_communication():
    document = document_of(saved([event("user_annotation", "gloo:all_reduce", 20, 900, thread=2, **shapes([450]))]))

    assert document["summary"]["time_by_cause_s"]["communication"] == 900e-6
    assert document["collectives"][0]["bandwidth_bytes_per_s"] == 450 * 4 / 900e-6


@pytest.mark.parametrize(("job", "size_bytes"), [({"world_size": 4, "pg_count": 1}, 4 * 450 * 4), ({}, None)])
def test_an_all_gathers_size_is_its_output_where_only_its_input_is_recorded(job, size_bytes):
    path = saved([event("user_annotation", "gloo:all_gather", 20, 900, **shapes([450]))], distributedInfo=job)

    assert document_of(path)["collectives"][0]["size_bytes"] == size_bytes


def test_a_ranks_overlapping_collectives_count_once():
    Path("job").mkdir()
    for rank in range(2):
        events = [event("user_annotation", "gloo:all_reduce", 10 * n, 100, thread=n) for n in range(rank + 1)]
        saved(events, f"job/rank{rank}.json")

    assert [rank["collectives_s"] for rank in document_of("job")["ranks"]] == [100e-6, 110e-6]


def test_an_nccl_collective_has_its_bytes_and_bandwidth():
    scope = event("user_annotation", "nccl:all_reduce", 0, 10)
    call, kernel = launch(1, 2, "ncclDevKernel_AllReduce_Sum_bf16(int)", 20, 100)
    kernel["args"] |= {"In msg nelems": 5000, "Out msg nelems": 5000, "Group size": 4, "dtype": "BFloat16"}
    (collective,) = document_of(saved([scope, call, kernel]))["collectives"]

    assert (collective["name"], collective["size_bytes"]) == ("nccl:all_reduce", 5000 * 2)
    assert collective["bus_bandwidth_bytes_per_s"] == pytest.approx(5000 * 2 / 100e-6 * 2 * 3 / 4)


def test_a_folder_of_ranks_names_the_straggler(cli):
    Path("job").mkdir()
    for rank, work_us in enumerate([100, 400, 150]):
        events = [*launch(1, 0, "gemm", 0, work_us), *launch(2, 1, "ncclKernel_AllReduce", work_us, 450 - work_us)]
        saved(events, f"job/worker{rank}.pt.trace.json", distributedInfo={"rank": rank, "world_size": 4})
    document = document_of("job")
    text = cli("view", "job", "--output-format", "summary-text").out

    assert [(rank["work_s"], rank["communication_s"]) for rank in document["ranks"]] == [
        (100e-6, 350e-6),
        (400e-6, 50e-6),
        (150e-6, 300e-6),
    ]
    assert (document["straggler"], document["ops"][0]["time_s"]) == (1, 400e-6)
    assert "Rank 1 is the straggler" in text
    assert "3 of the job's 4 ranks" in text

    saved(events, "job/again.json", distributedInfo={"rank": 2})
    assert "both of rank 2" in cli("view", "job", status=2).err


@pytest.mark.parametrize(
    ("name", "kind", "bound"),
    [
        ("triton_poi_fused_addmm_relu_3", "element-wise", "memory"),
        ("triton_tem_fused_mm_0", "matmul", None),
        ("volta_sgemm_128x32_nt", "matmul", None),
        ("Cijk_Alik_Bljk_BBS_BH_MT32x32x256_MI16x16x1", "matmul", "memory"),
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", "matmul", None),
        ("void flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128>>(Params)", "attention", None),
        ("void vllm::reshape_and_cache_flash_kernel<float>(float*)", "copy", "memory"),
        ("_ZN7ck_tile6kentryILi1ENS_12Rmsnorm2dFwdI", "normalization", "memory"),
        ("void fbgemm_gpu::permute_indices_weights_kernel<false>(int)", "lookup", "memory"),
        ("gemma_rms_norm_kernel", "normalization", "memory"),
        ("my_kernel", None, None),
    ],
)
def test_a_kernels_kind_follows_from_its_name(name, kind, bound):
    assert infer(name) == (kind, bound)


@pytest.mark.parametrize(
    ("grid", "duration_us", "bound"),
    [
        ([1, 1, 1024], 900, "memory"),  # With any K, 32 x 64 stays under 2 / (1/32 + 1/64) / 4 = 10.7 FLOP/byte.
        ([128, 64, 1], 900, "compute"),  # 4096 x 4096 reaches the ridge of 12.5 with a K of 25, in 44 us.
        ([128, 64, 1], 60, None),
        ([1, 512, 1], 900, None),  # M may be 1, or 32.
    ],
)
def test_an_fp32_matmuls_bound_follows_from_its_grid_and_duration(grid, duration_us, bound):
    call, kernel = launch(1, 2, "ampere_sgemm_32x64_nn", 20, duration_us)
    kernel["args"]["grid"] = grid
    neuronscope.load(saved([call, kernel], deviceProperties=A100)).save("sgemm.nstrace")

    assert document_of("sgemm.nstrace")["ops"][0]["bound"] == bound


def test_a_compiled_kernel_has_an_inferred_kind_and_the_bytes_of_its_arguments(cli):
    path = one_kernel("triton_red_fused_mean_0", shapes([64, 32], [64]), kernel="triton_")
    row = document_of(path)["ops"][0]

    assert (row["inferred_kind"], row["bound"], row["flops"]) == ("reduction", "memory", None)
    assert row["min_bytes"] == (64 * 32 + 64) * 4
    assert "reduction (inferred)" in cli("view", path, "--output-format", "summary-text").out


@pytest.mark.parametrize(
    ("gpu", "name"),
    [
        (Gpu(name="NVIDIA RTX A1000"), None),
        (Gpu(name="NVIDIA A100-SXM4-40GB MIG 1g.5gb", num_sms=14), None),
        (Gpu(name="AMD Instinct MI300X", num_sms=38), None),
        (Gpu(name="NVIDIA A100 80GB PCIe", num_sms=108), "A100 80 GB PCIe"),
        (Gpu(name="NVIDIA B200"), "B200"),
        (Gpu(num_sms=304, compute_major=9, compute_minor=4, total_global_mem=192 * GIB), "MI300X"),
        (Gpu(num_sms=304, compute_major=9, compute_minor=4, total_global_mem=256 * GIB), None),
    ],
)
def test_a_gpu_is_matched_exactly(gpu, name):
    device = recognise(gpu).device

    assert (device.name if device else None) == name


def test_every_gpu_of_the_catalogue_is_recognised():
    found = {recognise(Gpu(name=entry["names"][0])).device.name for entry in read_data("gpu_names.toml").values()}

    assert {"T4", "A10G", "L4", "L40S", "H200", "H100 PCIe", "V100 PCIe", "V100S PCIe"} < found


def test_an_operator_above_its_roof_says_that_the_roof_is_wrong():
    product = shapes([4096, 4096], [4096, 4096])  # At the FP32 peak of 19.5 TFLOP/s, it takes 7 ms.

    assert "the roof is wrong" in notes_of(one_kernel("aten::mm", product, duration_us=1000))
    assert "roof is wrong" not in notes_of(one_kernel("aten::mm", product, duration_us=7100))


@pytest.mark.parametrize("variant", ["efficient_attention", "cudnn_attention", "fused_attention_overrideable"])
def test_causal_attentions_backward_is_counted_as_flash_attentions(variant):
    def flops(variant, is_causal):
        name = f"_scaled_dot_product_{variant}_backward"
        arguments = [argument.name for argument in getattr(torch.ops.aten, name).default._schema.arguments]
        inputs = shapes(*[[1, 2, 2048, 64]] * 4)
        inputs["Concrete Inputs"] = [str(is_causal) if argument == "is_causal" else "" for argument in arguments]
        return neuronscope.load(one_kernel(f"aten::{name}", inputs)).ops["roof_flops"][0]

    assert flops(variant, True) == flops("flash_attention", True) < 0.6 * flops(variant, False)


@pytest.mark.parametrize(
    ("kind", "size_bytes"),
    [("c10::Float8_e4m3fnuz", 1), ("c10::Float8_e8m0fnu", 1), ("c10::complex<double>", 16), ("long unsigned int", 8)],
)
def test_rare_types_have_their_sizes(kind, size_bytes):
    path = one_kernel("aten::copy_", shapes([6], [6]) | {"Input type": [kind, kind]})

    assert neuronscope.load(path).ops["min_bytes"][0] == 2 * 6 * size_bytes


@pytest.mark.parametrize(
    ("kernel", "size_bytes"),
    [("CatArrayBatchedCopy<c10::Half, unsigned int, 2>(int)", 2 * 8 * 2), ("CatArrayBatchedCopy", None)],
)
def test_a_list_of_tensors_has_its_kernels_type_or_none(kernel, size_bytes):
    row = document_of(one_kernel("aten::cat", {"Input Dims": [[[3], [5]]], "Input type": ["TensorList"]}, kernel))[
        "ops"
    ][0]

    assert (row["min_bytes"], row["bound"]) == (size_bytes, "memory")


def test_sizes_saved_as_floats_are_counted_or_said_to_be_unreadable():
    assert neuronscope.load(one_kernel("aten::mm", shapes([2.0, 8.0], [8.0, 4.0]))).summary.model_flops == PRODUCT_FLOPS
    assert neuronscope.load(one_kernel("aten::mm", shapes([2.5, 8], [8, 4]))).summary.model_flops is None
    assert "are unknown: aten.mm" in notes_of("trace.json")


def test_memory_events_give_the_peak_and_what_is_alive_there():
    def change(at_us, address, change_bytes, total_bytes):
        sizes = {"Addr": address, "Bytes": change_bytes, "Total Allocated": total_bytes, "Total Reserved": 4096}
        return event("cpu_instant_event", "[memory]", at_us, 0, **sizes, **{"Device Type": 1}) | {"ph": "i"}

    # 1,000 bytes were there before, of which 200 are released. All of it happens before the device's first kernel.
    changes = [change(2, 1, 300, 1300), change(3, 2, -200, 1100), change(4, 3, 500, 1600), change(5, 1, -300, 1300)]
    neuronscope.load(saved([event("cpu_op", "aten::relu", 1, 8), *changes, *launch(1, 6, "k", 20, 10)])).save(
        "m.nstrace"
    )
    program = Analysis(open_trace("m.nstrace")).main

    assert program.summary.peak_memory_bytes == 1600
    assert program.peak.bytes_by_kind == {"allocated earlier": 800, "allocated while recording": 300 + 500}


@pytest.mark.parametrize("name", [r"C:\Users\me\train.py", r"app\train.py", "a\x01b.py", 'a"b.py'])
def test_a_name_that_pytorch_did_not_escape_is_read(name):
    path = Path(saved([event("python_function", "NAME(3): step", 0, 20), event("cpu_op", "aten::mm", 5, 9, **PRODUCT)]))
    path.write_text(path.read_text().replace("NAME", name))

    assert neuronscope.load(path).ops["source"][0] == f"{name}:3"


def test_a_name_that_cannot_be_told_from_its_json_is_named_by_its_line(cli):
    path = Path(gpu_trace())
    path.write_text(path.read_text().replace('"name": "odd"', '\n"name": "run {"a": "b"} again"'))
    message = " ".join(cli("view", path, status=2).err.split())

    assert "at line 2" in message
    assert "Take the quotes and backslashes out" in message
