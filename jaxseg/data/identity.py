"""Telling that two cases are of one patient, by their scans as well as their names.

A signature holds, for each channel, the signs of a checkerboard contrast at 12×12×12 places in the middle of the
tissue. That contrast is blind to the smooth anatomy that all heads share and sees the detail that they do not, and
signs are blind to the intensity scale. The places follow the tissue's centre and spread, and not the grid.
Models store signatures, so a change to how they are made would make them forget their scans.
"""

import base64
import hashlib
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int8

from jaxseg.data import outline
from jaxseg.data.cases import patient_key

_SIDE = 12
_REACH = 1.1
"""Of the places, in standard deviations of the tissue's position. The largest cube within a ball reaches 1.29."""
_FEWEST_CONTRASTS = 300
_ALIKE = 0.55
"""The correlation of signs from which two channels are copies. docs/splits.md has what was measured on either side."""
_GLIMPSE: Any = (..., *np.ix_(*[(1, 3, 5, 6, 8, 10)] * 3))
"""An eighth of the places, which is enough to rule out nearly every other scan."""
_MIRRORS = [axes for count in range(4) for axes in itertools.combinations((1, 2, 3), count)]
_SERIAL = re.compile(r"(case|sub|subj|subject|patient|pat|pt|scan|image|img|id|[a-z])?[-_ ]?\d{1,4}", re.IGNORECASE)


def signature(image: Float[np.ndarray, "x y z channel"], brain: Bool[np.ndarray, "x y z"]) -> str:
    """A text that copies of a prepared scan nearly share: a word for each channel that shows anything."""
    sample = outline.coarse(brain.shape)
    image, brain = np.asarray(image[sample]), np.array(brain[sample])
    if not brain.any():
        return ""
    contrasts = np.moveaxis(image, -1, 0).astype(np.float32, order="C")
    contrasts -= outline.levels(image, brain)[0, :, None, None, None]
    contrasts *= brain
    scales = np.abs(contrasts).mean((1, 2, 3))
    weights = list(map(_differences, brain.shape, *outline.spread(outline.tissue(image, brain))))
    for along in weights:
        contrasts = np.tensordot(contrasts, along, (1, 1))
    tiny = math.prod(map(np.linalg.matrix_rank, weights)) < _FEWEST_CONTRASTS
    return " ".join(filter(None, (_word(*channel, tiny) for channel in zip(contrasts, scales, strict=True))))


def _differences(planes: int, centre: float, deviation: float) -> Float[np.ndarray, "place plane"]:
    """Weights that subtract neighbouring local means along an axis; in a single slice, the slice itself."""
    step = 2 * _REACH * deviation / _SIDE
    places = np.clip(centre + step * (np.arange(_SIDE + 1) - _SIDE / 2), 0, planes - 1)
    means = np.maximum(1 - np.abs(np.arange(planes) - places[:, None]) / max(step, 1), 0)
    means /= means.sum(1, keepdims=True)
    return (np.diff(means, axis=0) if step else means[1:]).astype(np.float32)


def _word(contrast: np.ndarray, scale: float, tiny: bool) -> str:
    signs = (np.sign(contrast) * (np.abs(contrast) > 1e-5 * scale)).astype(np.int8).ravel()
    if not signs.any():
        return ""
    # Flat places, and a tiny scan's few values, would agree by chance. They get bits that only exact copies share.
    coins = np.unpackbits(np.frombuffer(hashlib.shake_128(signs.tobytes()).digest(signs.size // 8), np.uint8))
    return base64.b64encode(np.packbits(np.where((signs == 0) | tiny, coins, signs > 0)).tobytes()).decode()


def _signs(signature: str) -> Int8[np.ndarray, "channel x y z"]:
    bits = np.unpackbits(np.frombuffer(b"".join(map(base64.b64decode, signature.split())), np.uint8))
    return (2 * bits.view(np.int8) - 1).reshape(-1, _SIDE, _SIDE, _SIDE)


def _rows(signs: np.ndarray) -> np.ndarray:
    """Unit vectors, whose products are correlations."""
    places = signs.shape[-1] ** 3
    return signs.reshape(-1, places) * np.float32(places**-0.5)


class Gallery:
    """Signatures, arranged to find the copies of a scan among them."""

    def __init__(self, signatures: Sequence[str]) -> None:
        self._signs = list(map(_signs, signatures))
        self._glimpses = _rows(np.concatenate([_signs(""), *self._signs])[_GLIMPSE])
        self._owners = np.repeat(np.arange(len(signatures)), list(map(len, self._signs)))
        # Lesions drawn on one template are all alike, so a copy has to stand out from what is usual.
        pairs = itertools.combinations(self._signs[:: 1 + len(signatures) // 16], 2)
        shared = [np.mean(first * second) for first, second in pairs if first.size == second.size > 0]
        self._alike = _ALIKE + (1 - _ALIKE) * (max(np.quantile(shared, 0.25), 0) if len(shared) >= 6 else 0)

    def copies(self, signature: str) -> list[int]:
        """The signatures that share with this one more than half of the channels of whichever has fewer.

        Channels may be in any order, and the scan mirrored, as it is in a copy whose header was lost.
        """
        signs = _signs(signature)
        # Mirroring an axis also reverses the differences along it.
        mirrored = np.stack([np.flip(signs, axes) * (-1) ** len(axes) for axes in _MIRRORS])
        near = (_rows(mirrored[_GLIMPSE]) @ self._glimpses.T).max(0, initial=0) > 0.6 * _ALIKE
        ours, found = _rows(mirrored), []
        for index in np.unique(self._owners[near]).tolist():
            alike = (ours @ _rows(self._signs[index]).T >= self._alike).reshape(len(_MIRRORS), len(signs), -1)
            shared = np.minimum(alike.any(1).sum(1), alike.any(2).sum(1)).max()
            if 2 * shared > min(alike.shape[1:]):
                found.append(index)
        return found


@dataclass(frozen=True)
class Roster:
    """The patients that a model was trained on, in a form that may be shared."""

    names: tuple[str, ...] = ()
    """Hashed."""
    signatures: tuple[str, ...] = ()
    unsigned: bool = False
    """Whether some of the patients are known by name alone."""

    @classmethod
    def of(cls, patients: Iterable[str], signatures: Iterable[str] = ()) -> "Roster":
        names, scans = {_hashed(patient) for patient in patients}, set(signatures)
        return cls(tuple(sorted(names)), tuple(sorted(scans - {""})), bool(names) and (not scans or "" in scans))

    def __or__(self, other: "Roster") -> "Roster":
        names, signatures = {*self.names, *other.names}, {*self.signatures, *other.signatures}
        return Roster(tuple(sorted(names)), tuple(sorted(signatures)), self.unsigned or other.unsigned)

    def knows(self, patient: str | None, signature: str | None, case_id: str | None = None) -> bool:
        """Whether the scan was trained on, or its patient's name: another time point has other content.

        A name is a coincidence only if all of these hold: it is a serial number such as case_001, it is the whole of
        `case_id`, so that no time point is in question, and the scans could be compared and differ.
        """
        if signature and self._gallery.copies(signature):
            return True
        if not patient or _hashed(patient) not in self.names:
            return False
        bare = _SERIAL.fullmatch(patient) and patient.casefold() == (case_id or "").casefold()
        return not (bare and signature and not self.unsigned)

    @cached_property
    def _gallery(self) -> Gallery:
        return Gallery(self.signatures)


def _hashed(patient: str) -> str:
    return hashlib.sha256(patient_key(patient).encode(errors="replace")).hexdigest()[:16]
