"""Make the same mathematics cost the same, however it is spelled.

`regions.py` finds the runs of operators that compute something from one tensor. `functions.py` and `norms.py` tell
what that is, and describe the built-in operator that would do it. That stand-in is differentiated and fused in the
region's place, and `stand_ins.py` then shares its cost among the model's own operators. The executor never sees a
stand-in, so values are those of the model's own spelling.
"""
