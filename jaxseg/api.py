"""jaxseg from a notebook or a script. A mistake of yours raises `UserError`.

Each call leaves the settings of its process as it found them.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from jaxseg import config as configs
from jaxseg.config import Config
from jaxseg.data import codings, nifti, prepare, restore
from jaxseg.data.cases import channel_name
from jaxseg.data.task import Coding
from jaxseg.devices import compile_cache, runtime, signals
from jaxseg.devices.parallel import Team
from jaxseg.errors import UserError, require
from jaxseg.inference import remarks
from jaxseg.inference.segmenter import Segmentation, Segmenter
from jaxseg.metrics.cohorts import COHORTS
from jaxseg.metrics.pairs import score_files
from jaxseg.planning.request import Request
from jaxseg.storage import models
from jaxseg.training import run

__all__ = ["Predictor", "Run", "UserError", "load", "score", "train"]

Location = str | Path
Volume = Location | nibabel.Nifti1Pair | np.ndarray
Channels = Mapping[str, Volume] | np.ndarray
"""A volume for each channel's name, or one `[x, y, z, channel]` array in the order of `Predictor.channels`."""


@dataclass(frozen=True)
class Predictor:
    """A trained model, or an ensemble. Answers lie on the input's grid: arrays for arrays, and else nibabel images."""

    _segmenter: Segmenter
    """It gets its device when it is used, so that loading does not fix JAX's devices."""

    def __repr__(self) -> str:
        return f"<Predictor from {', '.join(self.channels)} to {codings.describe(self.coding)}>"

    @property
    def channels(self) -> tuple[str, ...]:
        return self._segmenter.models[0].task.channels

    @property
    def coding(self) -> Coding:
        """Of the labels that it was trained on."""
        return self._segmenter.models[0].task.coding

    def segment(
        self,
        channels: Channels,
        *,
        affine: np.ndarray | None = None,
        mirror: bool = False,
        raw: bool = False,
        allow_unfamiliar: bool = False,
    ) -> Any:
        """Labels in `coding`, from intensities as scanned. Arrays need the `affine` that places them."""
        scan, found = self._find(channels, affine, allow_unfamiliar, mirror=mirror, raw=raw)
        remarks.tell_removed(scan, found.removed)
        values = codings.encode(restore.labels_on_grid(found.labels, scan), self.coding)
        return values if affine is not None else nifti.image_of(values, scan.frame.header, self.coding)

    def probabilities(
        self,
        channels: Channels,
        *,
        affine: np.ndarray | None = None,
        mirror: bool = False,
        allow_unfamiliar: bool = False,
    ) -> Any:
        """`[x, y, z, class]`, in the order of `coding.classes`."""
        scan, found = self._find(channels, affine, allow_unfamiliar, mirror=mirror, raw=True, keep_probabilities=True)
        assert found.probabilities is not None
        values = restore.probabilities_on_grid(found.probabilities, scan)
        return values if affine is not None else nifti.image_of(values, scan.frame.header)

    def _find(
        self, channels: Channels, affine: Any, allow_unfamiliar: bool, **options: Any
    ) -> tuple[prepare.Scan, Segmentation]:
        if isinstance(channels, np.ndarray):
            require(
                channels.shape[3:] == (len(self.channels),),
                f"expected [x, y, z, channel] with {', '.join(self.channels)}, not the shape {channels.shape}",
            )
            channels = dict(zip(self.channels, np.moveaxis(channels, -1, 0), strict=True))
        require(
            isinstance(channels, Mapping), f"give a dictionary with a volume for each of {', '.join(self.channels)}"
        )
        given = {channel_name(name): volume for name, volume in channels.items()}
        require(len(given) == len(channels), f"some of {', '.join(channels)} name the same channel")
        segmenter = replace(self._segmenter, team=Team(Team.on_this_host().devices[:1]), **options)
        task, *others = (model.task for model in segmenter.models)
        wanted = prepare.needed_channels(given, task, segmenter.spare_channels)
        require(given.keys() >= set(wanted), f"the model takes {', '.join(task.channels)}, but got {', '.join(given)}")
        headers = {name: _header(given[name], name, affine) for name in wanted}
        with compile_cache.borrowed(), runtime.memory_advice("predict on a device with more memory"):
            scan = prepare.scan_of("given", prepare.Frame.of(headers, task), task, others=others)
            remarks.vet(scan, segmenter.models, allow_unfamiliar, "allow_unfamiliar=True")
            return next(segmenter.segment([scan]))


@dataclass(frozen=True)
class Run:
    folder: Path
    dice: dict[str, float]
    """Each region's mean over the held-out cases."""
    model: Predictor


def train(
    config: Location | Config,
    data: Location,
    *,
    val: Location | None = None,
    fold: int | str | None = None,
    folds: int | None = None,
    splits: Location | None = None,
    labels: str | None = None,
    out: Location | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int = 0,
    start_from: Location | None = None,
    settings: Sequence[str] = (),
) -> Run:
    """As `jaxseg train`, whose `--from` is `start_from` and whose `--set` is `settings`. It resumes likewise."""
    started, held_out = time.monotonic(), None if fold is None else str(fold)
    require(not isinstance(settings, str), 'settings is a list, as in ["sampler.batch=4"]')
    sources = Path(data), _path(val), labels, held_out, folds, _path(splits)
    request = Request(config, *sources, steps, minutes, seed, _path(start_from), tuple(settings))
    try:
        with compile_cache.borrowed():
            outcome = run.train(request, _path(out), started)
    except signals.Stopped as stop:
        raise KeyboardInterrupt(f"{stop}; to resume, repeat the call with out={str(stop.folder)!r}") from None
    return Run(outcome.folder, outcome.dice, load(outcome.folder, config=request.loaded))


def load(*runs: Location, config: Location | Config | None = None) -> Predictor:
    """Open a run or its model folder; several make an ensemble. `config` defines a network of your own."""
    require(runs, "name at least one run")
    own = () if config is None else (config if isinstance(config, Config) else configs.load(config),)
    return Predictor(Segmenter([models.load(Path(each), own) for each in runs], Team(())))


def score(
    prediction: Volume,
    truth: Volume,
    *,
    labels: str | Coding,
    prediction_labels: str | Coding | None = None,
    affine: np.ndarray | None = None,
    lesionwise: str | None = None,
) -> dict[str, dict[str, float]]:
    """Each region's scores by name, as `jaxseg evaluate` gives them. `labels` is the truth's coding."""
    require(lesionwise in (None, *COHORTS), f"lesionwise is one of {', '.join(COHORTS)}")
    true, predicted = (
        nifti.labels_of(_header(volume, name, affine))
        for volume, name in ((truth, "truth"), (prediction, "prediction"))
    )
    coding = _coding(labels)
    used = _coding(prediction_labels or predicted.coding or coding)
    return score_files(true, predicted, coding, used, COHORTS[lesionwise] if lesionwise else None).regions


def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(location)


def _coding(coding: str | Coding) -> Coding:
    return coding if isinstance(coding, Coding) else codings.named(coding)


def _header(volume: Volume, name: str, affine: np.ndarray | None) -> nifti.Header:
    if isinstance(volume, str | Path):
        return nifti.read_header(Path(volume))
    if not isinstance(volume, nibabel.spatialimages.SpatialImage):
        affine = np.asarray(affine)
        require(affine.shape == (4, 4), f"{name}: an array has no orientation or spacing, so give its 4×4 affine")
        return nifti.header_in_memory(np.asarray(volume), affine, name)
    return nifti.header_in_memory(np.asanyarray(volume.dataobj), volume.affine, name, volume.header)
