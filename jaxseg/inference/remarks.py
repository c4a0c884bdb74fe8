"""What is said about a scan before it is segmented, and about its segmentation after."""

import logging
from collections.abc import Sequence

import numpy as np
from nibabel.affines import apply_affine

from jaxseg.cleanup import Removed
from jaxseg.data import identity
from jaxseg.data.prepare import Scan
from jaxseg.data.traits import doubts_without_profile
from jaxseg.errors import UserError
from jaxseg.inference import lesions
from jaxseg.inference.lesions import Lesion
from jaxseg.inference.model import Model

_log = logging.getLogger("jaxseg")


def vet(scan: Scan, models: Sequence[Model], allow_unfamiliar: bool, option: str) -> list[str]:
    """Reasons to doubt the scan's result. One of another kind than a model's is refused, unless `option` allows it."""
    profiles = [model.profile for model in models if model.profile]
    objection = next(filter(None, (profile.objection(scan.traits) for profile in profiles)), None)
    if objection and not allow_unfamiliar:
        raise UserError(f"case {scan.id} in {scan.frame.header.path.parent}: {objection} ({option} overrules this)")
    # One member's, since several would each tell of the same thing in other figures.
    doubts = max((_doubts(scan, model) for model in models), key=len)
    notices = [objection, *doubts] if objection else doubts
    for notice in notices:
        _log.warning(f"case {scan.id}: {notice}")
    present = {channel.name for channel in scan.traits.channels}  # Loading has said which are not.
    return [f"it has no {name} channel" for name in models[0].task.channels if name not in present] + notices


def _doubts(scan: Scan, model: Model) -> list[str]:
    if model.profile:
        return model.profile.doubts(scan.traits)
    return doubts_without_profile(scan.traits, model.stages[-1].least_window, model.task.spacing)


def trained_on(scan: Scan, patient: str, models: Sequence[Model]) -> bool | None:
    """Whether any of the models was, or None if one does not know."""
    signatures, answers = {}, []
    for model in models:
        way, view = model.task.preprocessing, scan.seen_by(model.task)  # A CT's signature depends on the window.
        if model.roster and way not in signatures:
            signatures[way] = identity.signature(view.image, view.brain)
        answers.append(model.roster and model.roster.knows(patient, signatures[way], scan.id))
    return any(answers) or (None if None in answers else False)


def tell_removed(scan: Scan, removed: Sequence[Removed]) -> list[Lesion]:
    """Log one line about what the clean-up took, and list the pieces on the input's grid, the largest first."""
    to_voxel = np.linalg.inv(scan.frame.grid.affine) @ scan.affine
    placed = ((piece.region, piece.ml, piece.confidence, apply_affine(to_voxel, piece.centre)) for piece in removed)
    pieces = lesions.listed(scan.frame.grid, placed)
    if pieces:
        regions = [piece.region for piece in removed]
        counts = ", ".join(f"{regions.count(region)} {region}" for region in dict.fromkeys(regions))
        _log.warning(
            f"case {scan.id}: clean-up removed {counts}; the largest, {pieces[0]['ml']:.3g} ml of "
            f"{pieces[0]['region']}, at voxel {tuple(pieces[0]['voxel'])}"
        )
    return pieces
