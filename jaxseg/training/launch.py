"""What the `train` command and the Python interface both do to start a run."""

import itertools
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jaxseg import config as configs
from jaxseg.config import Config
from jaxseg.data import codings
from jaxseg.data.records import describe
from jaxseg.devices import parallel
from jaxseg.errors import require
from jaxseg.models.heads import Head
from jaxseg.training import experiment
from jaxseg.training.problem import Problem
from jaxseg.training.sources import Sources, gather
from jaxseg.training.transfer import Origin


@dataclass(frozen=True)
class Recipe:
    name: str
    config: Config
    code: str | None
    """A fingerprint of the user's config file."""
    origin: Origin | None

    @classmethod
    def of(cls, source: str | Path | Config, assignments: Sequence[str], start_from: Path | None) -> "Recipe":
        if isinstance(source, Config):
            name, config, code = f"custom-{zlib.crc32(json.dumps(describe(source)).encode()):08x}", source, None
        else:
            name, config, code = configs.find(source).stem, configs.load(source), configs.fingerprint(source)
        origin = Origin.load(start_from, config) if start_from else None
        config = configs.adjust(origin.lend_network(config) if origin else config, assignments)
        require(
            not origin or config.network == origin.model.stages[-1].network,
            f"fine-tuning keeps the network of {start_from}, so its settings cannot be changed",
        )
        name += "-tuned" if origin else ""
        return cls(name, config, code, origin)


def say(text: str) -> None:
    if parallel.is_leader():
        print(text, flush=True)


def prepare(recipe: Recipe, sources: Sources, seed: int, out: Path | None) -> tuple[Problem, Path]:
    """Read the data, choose the run's folder, and say what will be trained."""
    require(0 <= seed < 2**32, "the seed must be at least 0 and below 2³²")
    problem = gather(sources, recipe.config, seed, quiet=not parallel.is_leader())
    if origin := recipe.origin:
        unseen = [subject for subject in problem.val if problem.patients[subject.id] not in origin.patients]
        if seen := len(problem.val) - len(unseen):
            say(
                f"{seen} held-out cases are not scored, as the starting model was trained on patients of those names. "
                "If they are other people, start from the run's model folder."
            )
        if not origin.keeps_outputs(problem.task, Head.of(recipe.config.outputs, problem.task.coding)):
            say("The output layers start afresh, as the labels or the `outputs` setting differ from the model's.")
        problem = replace(problem, val=unseen, origin=origin)
    task, folder = problem.task, out or parallel.on_leader(lambda: _new_folder(recipe.name))
    say(f"Cases: {len(problem.train)} to train on, {len(problem.val)} held out")
    say(f"Channels: {', '.join(task.channels)} at {' x '.join(f'{mm:g}' for mm in task.spacing)} mm")
    say(f"Labels: {codings.describe(task.coding)}")
    devices = parallel.Team.for_batch(recipe.config.sampler.batch).devices
    say(f"Devices: {len(devices)} x {devices[0].device_kind}\nRun: {folder}")
    return problem, folder


def run(recipe: Recipe, problem: Problem, length: experiment.Length, out: Path, started: float) -> experiment.Outcome:
    outcome = experiment.run(problem, length, out, recipe.name, started, recipe.code)
    finished = "Already finished" if outcome.already_finished else "Finished"
    say(f"{finished} in {outcome.seconds:.0f} s: {out / 'report.html'}")
    if outcome.dice:
        say("Held-out Dice: " + "  ".join(f"{region} {dice:.3f}" for region, dice in outcome.dice.items()))
    return outcome


def _new_folder(name: str) -> Path:
    for number in itertools.count(1):
        folder = Path("runs") / f"{name}-{number}"
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return folder
