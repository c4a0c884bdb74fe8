"""The real step and pass, compiled for a card that need not be there. Nothing runs, and no scans are allocated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

from jaxseg.benchmarking import hlo
from jaxseg.benchmarking.cards import CARDS
from jaxseg.benchmarking.jobs import Setup, described
from jaxseg.data import phantoms
from jaxseg.data.files import atomic
from jaxseg.data.task import Shape, Subject
from jaxseg.devices import plugins, runtime
from jaxseg.devices.parallel import Team
from jaxseg.errors import UserError
from jaxseg.planning import choices, sizing
from jaxseg.training.trainer import Trainer

_WITHOUT_CUDNN = {"xla_gpu_experimental_enable_conv_fusion": False}
"""With no card to tune on, XLA would spend minutes on code of its own for fusions that a card gives to cuDNN."""


@dataclass(frozen=True)
class _Absent(Team):
    """Calling one of its programs notes the call, and gives the shapes of the results."""

    calls: list[Callable[[], Any]] = field(default_factory=list, compare=False)

    @property
    def local(self) -> Team:
        return self

    @property
    def local_ranks(self) -> list[int]:
        return list(range(len(self)))

    def pmap(self, *arguments: Any, **options: Any) -> Any:
        mapped = super().pmap(*arguments, **options)

        def call(*values: Any) -> Any:
            lowered = mapped.lower(*values)
            self.calls.append(partial(lowered.compile, _WITHOUT_CUDNN))
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), lowered.out_info)

        return call

    def replicate(self, tree: Any) -> Any:
        return tree


def absent_cards(target: str, count: int) -> Sequence[Any]:
    description = CARDS[target].description()
    try:
        with plugins.without_driver():
            return topologies.get_topology_desc(
                target, "cuda", target_config=description, topology=f"1x1x{count}"
            ).devices
    except NotImplementedError:
        raise UserError(
            "--target needs XLA's GPU compiler, from the extra `compile`: pip install '.[compile]'"
        ) from None


def _stand_in(shape: Shape) -> Subject:
    """A subject of this shape that takes no memory."""
    small = phantoms.subject(0)
    image, brain, label = (
        np.broadcast_to(x[0, 0, 0], (*shape, *x.shape[3:])) for x in (small.image, small.brain, small.label)
    )
    return replace(small, image=image, brain=brain, label=label)


def _figures(program: Any) -> dict[str, Any]:
    memory = program.memory_analysis()
    fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
    sizes = {"argument_bytes": memory.argument_size_in_bytes, "workspace_bytes": memory.temp_size_in_bytes + fresh}
    return hlo.count(program.as_text()) | sizes


def measure(setup: Setup, target: str, hlo_path: Path | None = None) -> dict[str, Any]:
    """Run in a fresh process, after `plugins.load_compiler`."""
    config = setup.configured()
    runtime.start()
    cards, subjects = absent_cards(target, setup.devices or 1), [_stand_in(setup.volume)] * setup.subjects
    team, jobs = _Absent(tuple(cards)), {}
    with mock.patch.object(jax, "devices", lambda *_: cards):  # Defaults are chosen by what the devices can do.
        given = [assignment.partition("=")[0] for assignment in setup.assignments]
        config, _ = choices.resolve(config, given, phantoms.TASK, [setup.volume] * setup.subjects, {})
        trainer = Trainer(config, phantoms.TASK, subjects, team)
        if "step" in setup.jobs:
            trainer.mapped_advance(*trainer.advance_arguments(1, 10**6))
            jobs["step"] = team.calls[-1]()
        if "pass" in setup.jobs:
            images = jax.ShapeDtypeStruct((len(team), *trainer.pool.shape, len(phantoms.TASK.channels)), np.float16)
            trainer.forward(trainer.variables(), images)
            jobs["pass"] = team.calls[-1]()
        fixed, each_voxel = sizing.step_bytes(trainer.config, sizing.anatomy(config.network, phantoms.TASK))
    if hlo_path:
        with atomic(hlo_path) as path:
            path.write_text(jobs["step"].as_text(), encoding="utf-8")
    figures = {name: _figures(program) for name, program in jobs.items()}
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(trainer.pool.resident)) // len(team)
    state = sum(x.nbytes for x in jax.tree.leaves(trainer.state))
    return described(trainer, setup) | {
        "rematerialised": trainer.config.rematerialise,
        "estimated_bytes": fixed + each_voxel * sizing.step_voxels(config, trainer.pool.shape, team),
        "resident": trainer.slots[0],
        "pool_bytes": held,
        "peak_bytes": held + state + max(job["workspace_bytes"] for job in figures.values()),
        "limit_bytes": runtime.memory_bytes(team.devices),
        "jobs": figures,
    }
