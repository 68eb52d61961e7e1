"""The emulator, which schedules a program over the engines, DMA and links of its cores. It is deterministic.

A program passes through these modules in order:

1. `cores` works out what each kernel asks of the hardware, with `traffic`, `links` and `host_fallback`.
2. `schedule` places the kernels of one core in time.
3. `execution` joins the schedules of the pipeline's stages, and adds the host's part.
4. `record` writes the result as a trace, with `critical_path`, `operator_rows`, `interval_rows` and `buffer_rows`.
"""
