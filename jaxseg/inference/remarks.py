"""What is said about a scan before it is segmented, and about its segmentation after."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from nibabel.affines import apply_affine

from jaxseg.cleanup import Removed
from jaxseg.data import identity
from jaxseg.data.prepare import Scan
from jaxseg.data.traits import doubts_without_profile
from jaxseg.errors import UserError
from jaxseg.inference.model import Model

_MOST_LISTED = 500

_log = logging.getLogger("jaxseg")


def vet(scan: Scan, models: Sequence[Model], allow_unfamiliar: bool, option: str) -> None:
    """Refuse a scan of another kind than any of the models was trained on. `option` is how the user overrules that."""
    profiles = [model.profile for model in models if model.profile]
    objection = next(filter(None, (profile.objection(scan.traits) for profile in profiles)), None)
    if objection and not allow_unfamiliar:
        raise UserError(f"case {scan.id} in {scan.frame.header.path.parent}: {objection} ({option} overrules this)")
    doubts = [doubt for model in models for doubt in _doubts(scan, model)]
    for remark in dict.fromkeys([objection, *doubts] if objection else doubts):
        _log.warning(f"case {scan.id}: {remark}")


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


def tell_removed(scan: Scan, removed: Sequence[Removed]) -> list[dict[str, Any]]:
    """Log one line about what the clean-up took, and list the pieces on the input's grid, the largest first."""
    grid, corner = scan.frame.grid, [side.start for side in scan.box]
    to_world = grid.ras.affine @ scan.frame.matrix_to(grid)
    to_voxel, pieces = np.linalg.inv(grid.affine), list[dict[str, Any]]()
    for piece in sorted(removed, key=lambda piece: -piece.ml)[:_MOST_LISTED]:
        mm = apply_affine(to_world, np.add(piece.centre, corner))
        voxel = np.rint(apply_affine(to_voxel, mm)).astype(int)
        sizes = {"ml": float(f"{piece.ml:.3g}"), "confidence": round(float(piece.confidence), 2)}
        pieces.append({"region": piece.region, **sizes, "voxel": voxel.tolist(), "mm": mm.round(1).tolist()})
    if pieces:
        regions = [piece.region for piece in removed]
        counts = ", ".join(f"{regions.count(region)} {region}" for region in dict.fromkeys(regions))
        _log.warning(
            f"case {scan.id}: clean-up removed {counts}; the largest, {pieces[0]['ml']:g} ml of "
            f"{pieces[0]['region']}, at voxel {tuple(pieces[0]['voxel'])}"
        )
    return pieces
