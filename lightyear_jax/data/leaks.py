"""Held-out sites, and the checks that no patient or picture is on both sides of a split."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from lightyear_jax.core.errors import InputError, refuse_new, suggest
from lightyear_jax.data.dataset import Dataset, Rows, Subset, encode
from lightyear_jax.data.formats import media
from lightyear_jax.data.formats.media import Media

_IF_LOCAL = (
    "If each site numbers its own patients, set data.patient_column to the columns of both the "
    "site and the patient."
)


def holding_out(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """All samples of these sites become the global test set."""
    if dataset.site is None:
        raise InputError(
            "data.hold_out_sites is set, but the source has no sites. Unset it, or name them with "
            "data.site_column or data.levels."
        )
    codes = encode([*dataset.sites, *names])[0].tolist()
    known = {code: site for site, code in enumerate(codes[: len(dataset.sites)])}
    for name, code in zip(names, codes[len(dataset.sites) :], strict=True):
        if code not in known:
            remedy = suggest(name, dataset.sites[:50])
            raise InputError(f"data.hold_out_sites: there is no site {name}. {remedy}")
    held = tuple(sorted({known[code] for code in codes[len(dataset.sites) :]}))
    subset = np.where(np.isin(dataset.site, held), np.int8(Subset.TEST), dataset.subset)
    if Subset.TRAIN not in subset:
        raise InputError("data.hold_out_sites leaves no site to train on. List fewer.")
    return dataclasses.replace(dataset, subset=subset, held_out=held)


def check(dataset: Dataset) -> None:
    """Refuse the splits that a source gives. Those that are drawn keep each patient whole."""
    if dataset.site is not None and dataset.held_out:
        rows = _straddling(dataset, np.isin(dataset.site, dataset.held_out))
        if len(rows):
            refuse_new(
                f"{_patients(dataset, rows)} both at a held-out site and at another "
                f"({_sites(dataset, rows)}), so the held-out score would be flattered. Hold out "
                f"all of these sites, or remove those patients' samples from one side. {_IF_LOCAL}"
            )
    if len(rows := _straddling(dataset, dataset.subset)):
        headers = {role: header for header, role in dataset.roles.items()}
        refuse_new(
            f"{_patients(dataset, rows)} in two splits, so the test scores would be flattered. "
            f"Keep each patient in one, or list {headers.get('split', 'the split')} in "
            f"data.ignore_columns to draw new splits. {_IF_LOCAL * bool(dataset.sites)}".strip()
        )


def refuse_twins(images: Sequence[Media], x: Rows) -> None:
    """A picture that is there in two formats may be trained on in one and tested in the other."""
    if len({image.format for image in images}) == 1:
        return
    others = x[:: -(-len(x) // 32)]

    def distance(one: Rows, other: Rows) -> float:
        return float(np.abs(one.astype(np.float32) - other).mean())

    seen: dict[object, dict[str | None, int]] = {}
    for row, image in enumerate(images):
        stem = media.stem_of(image.path)
        for key in (hash(x[row].tobytes()), stem, (image.path.parent.name, stem)):
            formats = seen.setdefault(key, {})
            for twin in (at for format, at in formats.items() if format != image.format):
                gap = distance(x[row], x[twin])
                apart = {distance(x[row], other) for other in others} - {0, gap}
                if np.ptp(x[row]) and 4 * gap <= min(apart, default=0):
                    raise InputError(
                        f"{images[twin]} and {image} are one picture in two formats. Keep one."
                    )
            formats.setdefault(image.format, row)


def at_several_sites(dataset: Dataset) -> tuple[str, str] | None:
    """Who is, and what to do if they are not the same people."""
    if dataset.site is None or not len(rows := _straddling(dataset, dataset.site)):
        return None
    return f"{_patients(dataset, rows)} at several sites ({_sites(dataset, rows)})", _IF_LOCAL


def _straddling(dataset: Dataset, sides: Rows) -> Rows:
    """The rows of the patients who are on more than one of `sides`."""
    if dataset.patient is None:
        return np.zeros(0, int)
    known = np.flatnonzero((dataset.patient >= 0) & (sides >= 0))
    patient, side = dataset.patient[known], sides[known]
    one = np.zeros(len(dataset.patients), sides.dtype)
    one[patient] = side
    return known[np.isin(patient, patient[side != one[patient]])]


def _patients(dataset: Dataset, rows: Rows) -> str:
    assert dataset.patient is not None
    names = [dataset.patients[code] for code in np.unique(dataset.patient[rows])]
    if len(names) == 1:
        return f"The patient {names[0]} is"
    return f"{len(names):,} patients ({', '.join(names[:10])}{', …' * (len(names) > 10)}) are"


def _sites(dataset: Dataset, rows: Rows) -> str:
    assert dataset.site is not None
    return ", ".join(dataset.sites[code] for code in np.unique(dataset.site[rows])[:10])
