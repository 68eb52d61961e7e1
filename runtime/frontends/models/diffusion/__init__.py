"""Load what diffusers saved: a whole pipeline, or one of its components.

Nothing here knows a model. A pipeline's own code runs on stand-ins for its components, and that rehearsal gives the
shapes, the order and the number of their calls.
"""
