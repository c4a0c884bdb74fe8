"""A plan as a run's `config.json` has it, with a note of the machine that the run began on."""

from dataclasses import replace
from importlib.metadata import version

import jax

from jaxseg import __version__, losses
from jaxseg.config import MACHINE, Config
from jaxseg.data import records
from jaxseg.devices.parallel import on_leader
from jaxseg.planning.plan import Asked, Plan
from jaxseg.storage import migrations
from jaxseg.storage.run_folder import Record, RunFolder

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def describe(plan: Plan) -> Record:
    stored = records.describe(plan)
    machine = {
        "machine": {name: stored["config"].pop(name) for name in MACHINE},
        "devices": [device.device_kind for device in jax.devices()],
        "versions": {"jaxseg": __version__} | {name: version(name) for name in _LIBRARIES},
    }
    heading = {key: stored["asked"][key] for key in ("name", "seed", "steps", "minutes")}
    return {"format": migrations.FORMAT} | heading | stored | machine


def asked(folder: RunFolder) -> Asked | None:
    """Of the folder's run, if it has one. This part needs none of the user's code."""
    stored = on_leader(folder.plan)
    with folder.reading_plan():
        return records.restore(Asked, stored["asked"]) if stored else None


def load(folder: RunFolder, config: Config) -> Plan:
    stored = on_leader(folder.plan)
    with folder.reading_plan():
        return restore(stored or {}, config)


def restore(stored: Record, config: Config) -> Plan:
    """`config` is that of the command that resumes the run. It supplies the user's code, and the use of the machine."""
    fields = {name: value for name, value in stored.items() if name in Plan.__annotations__}
    plan = records.restore(Plan, fields, [*records.parts(config), *losses.SHIPPED.values()])
    return replace(plan, config=replace(plan.config, **{name: getattr(config, name) for name in MACHINE}))
