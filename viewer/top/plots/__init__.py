"""The explorer's plots, drawn in characters: the roofline, the timeline and the memory curve."""
