"""Making a scan like those that a model was trained on: its channels aligned, and its skull stripped if theirs were."""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from jaxseg.data import alignment, boxes, nifti, prepare, resampling, stripping
from jaxseg.data.channels import Channel
from jaxseg.data.prepare import Frame, Placed, Scan
from jaxseg.data.task import Task
from jaxseg.data.traits import HUMAN_BRAIN_ML, Profile
from jaxseg.errors import UserError, require

_log = logging.getLogger("jaxseg")


class Trained(Protocol):
    @property
    def task(self) -> Task: ...

    @property
    def profile(self) -> Profile | None: ...


@dataclass(frozen=True)
class Intake:
    models: Sequence[Trained]
    align: bool = True
    allow_unfamiliar: bool = False
    """Whether a head that cannot be stripped is kept as it is."""

    @property
    def task(self) -> Task:
        return self.models[0].task

    @property
    def profiles(self) -> list[Profile]:
        return [model.profile for model in self.models if model.profile]

    def scan(self, case_id: str, frame: Frame, stacked: Sequence[str] = (), mask: nifti.Header | None = None) -> Scan:
        """As `prepare.scan_of`, which it equals for a scan that needs nothing. `mask` is the user's, of the brain."""
        task, *others = (model.task for model in self.models)
        placed = prepare.place(case_id, frame, task, stacked, others)
        if self.align and not task.preprocessing.windows:
            frame, placed = _aligned(case_id, frame, placed, task)
        if mask:
            return prepare.join(case_id, frame, _within(self._given_brain(mask, frame), placed), task)
        scan = prepare.join(case_id, frame, placed, task)
        if not self._wants_stripping(scan):
            return scan
        try:
            brain = self._found_brain(placed[task.preprocessing], frame)
        except UserError as error:
            failure = f"case {case_id} in {frame.header.path.parent}: its skull could not be stripped, as {error}"
            require(self.allow_unfamiliar, f"{failure}. The model takes stripped brains; give it a brain mask")
            _log.warning(failure)
            return scan
        _log.warning(f"case {case_id}: stripped its skull, which leaves {_millilitres(brain, frame):,.0f} ml")
        return prepare.join(case_id, frame, _within(brain, placed), task)

    def _wants_stripping(self, scan: Scan) -> bool:
        mri = not any(channel.windowed or channel.units == "ct" for channel in scan.traits.channels)
        brains_only = all(profile.kinds == ("brain",) for profile in self.profiles)
        return mri and brains_only and any(profile.sign_of_skull(scan.traits) for profile in self.profiles)

    def _found_brain(self, channels: dict[str, Channel], frame: Frame) -> np.ndarray:
        """A species that is smaller than ours is searched on a finer grid, as if it were our size."""
        usual = float(np.mean(self.profiles[0].millilitres))
        size = 1 if usual > HUMAN_BRAIN_ML[0] else (usual / stripping.ADULT_ML) ** (1 / 3)
        shape = np.ceil(frame.spacing * frame.shape / (stripping.VOXEL_MM * size)).astype(int).tolist()
        require(math.prod(shape) < 2**24, "it is far larger than a head")
        zoom, coarse = resampling.zoom(frame.shape, shape), {}
        for name, channel in channels.items():
            if channel.values.size and name not in self.task.preprocessing.unscaled:
                whole = boxes.move(channel.values, channel.box, boxes.whole(frame.shape))
                values, share = (resampling.linear(each, zoom, shape) for each in (whole, (whole != 0).view(np.uint8)))
                coarse[name] = values / share.clip(0.5) * (share > 0.5)
        brain = stripping.brain(coarse)
        return resampling.linear(brain.view(np.uint8), resampling.zoom(shape, frame.shape), frame.shape) > 0.5

    def _given_brain(self, mask: nifti.Header, frame: Frame) -> np.ndarray:
        """It may be on any grid, and may be a map of probabilities or a stripped scan."""
        (values,) = nifti.read_volumes(mask)
        inside = mask.grid.to_ras(values > 0.5).view(np.uint8)
        brain = resampling.tissue(inside, frame.matrix_to(mask.grid), frame.shape) > 0.5
        least = max((0.3 * profile.millilitres[0] for profile in self.profiles), default=0)
        size = _millilitres(brain, frame)
        require(size > least, f"{mask.path}: only {size:.3g} ml of it lies on {frame.header.path}, so it is no brain")
        return brain


def _millilitres(mask: np.ndarray, frame: Frame) -> float:
    return np.count_nonzero(mask) * float(frame.spacing.prod()) / 1000


def _each(change: Callable[[str, Channel], Channel], placed: Placed) -> Placed:
    return {
        way: {name: change(name, channel) if channel.values.size else channel for name, channel in channels.items()}
        for way, channels in placed.items()
    }


def _within(brain: np.ndarray, placed: Placed) -> Placed:
    def masked(_: str, channel: Channel) -> Channel:
        values = channel.values * brain[channel.box]
        values, box = boxes.crop(values, channel.box, values != 0)
        return replace(channel, values=values, box=box, kind="brain")

    return _each(masked, placed)


def _aligned(case_id: str, frame: Frame, placed: Placed, task: Task) -> tuple[Frame, Placed]:
    """To the channel of the output grid. If that alone has moved, the output is on the grid of another."""
    channels = {
        name: channel
        for name, channel in placed[task.preprocessing].items()
        if channel.kind != "block" and channel.units != "ct"
    }
    if frame.channel not in channels:
        return frame, placed

    def movement(fixed: str, moved: str) -> alignment.Movement | None:
        return alignment.movement(channels[fixed], channels[moved], frame.spacing)

    others = [name for name in channels if name != frame.channel]
    moves = {name: move for name in others if (move := movement(frame.channel, name))}
    if not moves:
        return frame, placed
    target = frame
    if len(moves) == len(others) > 1 and not any(itertools.starmap(movement, itertools.pairwise(others))):
        finest = min(others, key=lambda name: (round(frame.headers[name].grid.voxel_ml, 6), name != "t1ce"))
        target = Frame.of(frame.headers, replace(task, grid_channel=finest))
        moves = {frame.channel: replace(moves[finest], matrix=np.linalg.inv(moves[finest].matrix))}
    for name, move in moves.items():
        instead = f", so the result is on the grid of {target.channel}" * (target is not frame)
        _log.warning(
            f"case {case_id}: aligned {name} to {target.channel}, as it had moved by {move.mm:.1f} mm and "
            f"{move.degrees:.1f}°{instead}"
        )
    between = np.linalg.solve(frame.matrix_to(frame.grid), target.matrix_to(frame.grid))

    def moved(name: str, channel: Channel) -> Channel:
        if name in moves:
            return replace(prepare.resampled(channel, moves[name].matrix @ between, target.shape), blurred=True)
        return channel if target.grid.matches(frame.grid) else prepare.resampled(channel, between, target.shape)

    return target, _each(moved, placed)
