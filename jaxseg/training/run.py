"""One run from start to finish."""

from pathlib import Path

from jaxseg.planning.request import Request
from jaxseg.training import experiment, launch, sources


def train(request: Request, out: Path | None, started: float) -> experiment.Outcome:
    """Train into `out`, or resume there. `started` is the `time.monotonic()` from which minutes count."""
    recipe = launch.Recipe.of(request.config, request.settings, request.start_from)
    named = sources.Sources(request.data, request.val, request.labels, request.fold, request.folds, request.splits)
    problem, out = launch.prepare(recipe, named, request.seed, out)
    return launch.run(recipe, problem, experiment.Length(request.steps, request.minutes), out, started)
