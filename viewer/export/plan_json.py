"""A service's plan as JSON. docs/reference.md defines each key."""

import json

import msgspec

from neuronscope.profiler.analysis.document import JSON_FORMAT
from neuronscope.profiler.analysis.plan import ServicePlan
from neuronscope.viewer.wording.plan import verdict


def as_json(plan: ServicePlan) -> str:
    document = {
        "format": JSON_FORMAT,
        "origin": "emulated",
        "answer": verdict(plan),
        "name": plan.name,
        "load": plan.load,
        "targets": plan.targets,
        "rows": [msgspec.to_builtins(row) | {"is_roofline_bound": row.is_roofline_bound} for row in plan.rows],
        "findings": (plan.detail and plan.detail.findings) or (),
        "notes": [str(note) for note in plan.notes],
        "is_complete": plan.is_complete,
    }
    return json.dumps(msgspec.to_builtins(document))
