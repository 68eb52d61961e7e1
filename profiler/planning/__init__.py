"""Plan a service: simulate requests through a server whose every step is timed by the emulator.

- `service` holds the question, and `traffic` turns its load into requests (`load`) for any number of replicas.
- `step_times` finds the shapes that a step runs, and `pooled_costs` has workers fill the map of their costs.
- `replica` simulates one replica of a generating model, and `batcher` one of a model that answers in one call.
- `deployment` is one set-up under load, `sizing` finds how many instances it needs, and `search` compares them all.
"""
