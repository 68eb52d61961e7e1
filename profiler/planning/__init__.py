"""Plan a service: simulate requests through a server whose every step is timed by the emulator.

- `load` makes the requests, and `server` holds the server's settings.
- `step_times` finds the emulated programs that a step runs.
- `replica` simulates one replica of a generating model, and `batcher` one of a model that answers in one call.
- `simulation` shares the requests among the replicas.
"""
