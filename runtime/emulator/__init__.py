"""A deterministic schedule of a program over the engines, DMA and links of its cores."""
