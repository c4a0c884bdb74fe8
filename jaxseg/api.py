"""jaxseg from a notebook or a script. A mistake of yours raises `UserError`.

Each call leaves the settings of its process as it found them.
"""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import nibabel
import numpy as np

from jaxseg import config as configs
from jaxseg.config import Config
from jaxseg.data import codings, nifti, prepare, restore
from jaxseg.data.cases import BRAIN_MASK, channel_name
from jaxseg.data.intake import Intake
from jaxseg.data.task import Coding, Task
from jaxseg.devices import compile_cache, runtime, signals
from jaxseg.devices.parallel import Team
from jaxseg.errors import UserError, require
from jaxseg.inference import findings, pictures, remarks
from jaxseg.inference.segmenter import Segmentation, Segmenter
from jaxseg.metrics.cohorts import COHORTS
from jaxseg.metrics.pairs import score_files
from jaxseg.planning.request import Request
from jaxseg.storage import models, studies
from jaxseg.training import run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["Prediction", "Predictor", "Run", "UserError", "load", "score", "train"]

Location = str | Path
Volume = Location | nibabel.Nifti1Pair | np.ndarray
Channels = Mapping[str, Volume] | Volume
"""A volume for each channel's name, a `[x, y, z, channel]` array in the model's order, or its one channel's volume."""


@dataclass(frozen=True)
class Prediction:
    """What `jaxseg predict` writes about a case."""

    labels: Any = field(repr=False)
    """As `Predictor.segment` gives them."""
    volumes: dict[str, float]
    """Each region's, in ml."""
    lesions: list[dict[str, Any]] = field(repr=False)
    """Each one's `region`, `ml`, `confidence`, centre as `voxel` and `mm`, and whether the clean-up `dropped` it."""
    doubt: float | None
    notices: list[str]
    _scan: prepare.Scan = field(repr=False)
    _classes: np.ndarray = field(repr=False)
    _task: Task = field(repr=False)
    _middle: pictures.Cut = field(repr=False)

    def overlay(self, channel: str | None = None, at: Sequence[float] | None = None) -> "Figure":
        """The labels over a channel, in three planes through the largest lesion or through `at`, in mm."""
        from jaxseg.reporting import planes

        scan, names = self._scan, self._task.channels
        name = channel_name(channel) if channel else scan.traits.channels[0].name
        require(name in names, f"the model's channels are {', '.join(names)}, and not {channel}")
        require(at is None or np.shape(at) == (3,), "`at` is a point in mm, such as a lesion's `mm`")
        cut = self._middle if at is None else pictures.cut_through(scan, at)
        classes = pictures.sample(self._classes, scan.frame.grid.affine, cut)
        return planes.figure(pictures.greys(scan, cut)[names.index(name)], classes, self._task.coding, name)


@dataclass(frozen=True)
class Predictor:
    """A trained model, or an ensemble. Answers lie on the input's grid: arrays for arrays, and else nibabel images."""

    _segmenter: Segmenter
    """It gets its device when it is used, so that loading does not fix JAX's devices."""
    _align: bool = True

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
        scan, found, _ = self._find(channels, affine, allow_unfamiliar, mirror=mirror, raw=raw)
        remarks.tell_removed(scan, found.removed)
        return self._encoded(restore.labels_on_grid(found.labels, scan), scan, affine)

    def predict(
        self,
        channels: Channels,
        *,
        affine: np.ndarray | None = None,
        mirror: bool = False,
        raw: bool = False,
        allow_unfamiliar: bool = False,
    ) -> Prediction:
        """The labels of `segment`, with their volumes, lesions, doubt and overlay."""
        scan, found, notices = self._find(channels, affine, allow_unfamiliar, mirror=mirror, raw=raw, keep_beliefs=True)
        classes, task = restore.labels_on_grid(found.labels, scan), self._segmenter.models[0].task
        told = findings.of_prediction(scan, found, classes, task.coding, notices)
        lesions = [{**one, "dropped": False} for one in told["lesions"]]
        lesions += [{**one, "dropped": True} for one in told["removed"]]
        (_, cut), *_ = findings.places(scan, found, told, task.coding)
        labels = self._encoded(classes, scan, affine)
        return Prediction(labels, told["ml"], lesions, told["doubt"], told["notices"], scan, classes, task, cut)

    def probabilities(
        self,
        channels: Channels,
        *,
        affine: np.ndarray | None = None,
        mirror: bool = False,
        allow_unfamiliar: bool = False,
    ) -> Any:
        """`[x, y, z, class]`, in the order of `coding.classes`."""
        options = {"mirror": mirror, "raw": True, "keep_probabilities": True}
        scan, found, _ = self._find(channels, affine, allow_unfamiliar, **options)
        assert found.probabilities is not None
        values = restore.probabilities_on_grid(found.probabilities, scan)
        return values if affine is not None else nifti.image_of(values, scan.frame.header)

    def _encoded(self, classes: np.ndarray, scan: prepare.Scan, affine: np.ndarray | None) -> Any:
        values = codings.encode(classes, self.coding)
        return values if affine is not None else nifti.image_of(values, scan.frame.header, self.coding)

    def _find(
        self, channels: Channels, affine: Any, allow_unfamiliar: bool, **options: Any
    ) -> tuple[prepare.Scan, Segmentation, list[str]]:
        if isinstance(channels, np.ndarray) and channels.ndim > 3:
            require(
                channels.shape[3:] == (len(self.channels),),
                f"expected [x, y, z, channel] with {', '.join(self.channels)}, not the shape {channels.shape}",
            )
            channels = dict(zip(self.channels, np.moveaxis(channels, -1, 0), strict=True))
        if not isinstance(channels, Mapping):
            require(len(self.channels) == 1, f"give a dictionary with a volume for each of {', '.join(self.channels)}")
            channels = {self.channels[0]: channels}
        given = {channel_name(name): volume for name, volume in channels.items()}
        require(len(given) == len(channels), f"some of {', '.join(channels)} name the same channel")
        segmenter = replace(self._segmenter, team=Team(Team.on_this_host().devices[:1]), **options)
        intake = Intake(segmenter.models, self._align, allow_unfamiliar)
        task = intake.task
        wanted = prepare.needed_channels(given, task, segmenter.spare_channels)
        require(given.keys() >= set(wanted), f"the model takes {', '.join(task.channels)}, but got {', '.join(given)}")
        headers = {name: _header(given[name], name, affine) for name in wanted}
        with compile_cache.borrowed(), runtime.memory_advice("predict on a device with more memory"):
            mask = _header(given[BRAIN_MASK], BRAIN_MASK, affine) if BRAIN_MASK in given else None
            scan = intake.scan("given", prepare.Frame.of(headers, task), mask=mask)
            notices = remarks.vet(scan, segmenter.models, allow_unfamiliar, "allow_unfamiliar=True")
            return *next(segmenter.segment([scan])), notices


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
    longer: bool = False,
) -> Run:
    """As `jaxseg train`, whose `--from` is `start_from` and whose `--set` is `settings`. It resumes likewise."""
    started, held_out = time.monotonic(), None if fold is None else str(fold)
    require(not isinstance(settings, str), 'settings is a list, as in ["sampler.batch=4"]')
    sources = Path(data), _path(val), labels, held_out, folds, _path(splits)
    request = Request(config, *sources, steps, minutes, seed, _path(start_from), tuple(settings))
    try:
        with compile_cache.borrowed():
            outcome = run.train(request, _path(out), started, longer=longer)
    except signals.Stopped as stop:
        raise KeyboardInterrupt(f"{stop}; to resume, repeat the call with out={str(stop.folder)!r}") from None
    return Run(outcome.folder, outcome.dice, load(outcome.folder, config=request.loaded))


def load(
    *given: Location | Iterable[Location], config: Location | Config | None = None, align: bool = True
) -> Predictor:
    """Open a run or a study; several, or a list of them, make an ensemble. `config` defines a network of your own."""
    runs = [run for each in given for run in ([each] if isinstance(each, str | os.PathLike) else each)]
    require(runs, "name at least one run")
    own = () if config is None else (config if isinstance(config, Config) else configs.load(config),)
    members = [models.load(each, own) for each in studies.members(map(Path, runs))]
    return Predictor(Segmenter(members, Team(())), align)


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
