"""A plan as a run's `config.json` has it, with a note of the machine that the run began on."""

from dataclasses import replace
from importlib.metadata import version
from typing import Any

import jax

from jaxseg import __version__, losses
from jaxseg.config import MACHINE, Config
from jaxseg.data import records
from jaxseg.planning.plan import Plan
from jaxseg.storage import migrations

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def describe(plan: Plan) -> dict[str, Any]:
    stored = records.describe(plan)
    return (
        {"format": migrations.FORMAT}
        | stored
        | {
            "machine": {name: stored["config"].pop(name) for name in MACHINE},
            "devices": [device.device_kind for device in jax.devices()],
            "versions": {"jaxseg": __version__} | {name: version(name) for name in _LIBRARIES},
        }
    )


def restore(stored: dict[str, Any], config: Config) -> Plan:
    """`config` is that of the command that resumes the run. It supplies the user's code, and the use of the machine."""
    fields = {name: value for name, value in stored.items() if name in Plan.__annotations__}
    plan = records.restore(Plan, fields, [*records.parts(config), *losses.SHIPPED.values()])
    return replace(plan, config=replace(plan.config, **{name: getattr(config, name) for name in MACHINE}))
