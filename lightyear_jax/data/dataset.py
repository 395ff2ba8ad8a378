"""Labelled samples in memory, whatever their source."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lightyear_jax.core.errors import warn
from lightyear_jax.core.tasks import Task

Rows: TypeAlias = NDArray[Any]

MAX_CLASSES = 100_000
MAX_MASK_CLASSES = 200
IGNORED = 255
"""In a mask, a pixel that no loss or score counts."""
_MEANINGFUL = re.compile(r"""[^\W\d_]+|(?:^\.)?\d+(?:[.,]\d+)*|[^\w\s.,;:"-]|-\B|\B-""")
SHRINK = "Lower data.size, set data.channels = 1, list fewer images, or use a larger machine."


class Subset(IntEnum):
    TRAIN = 0
    VALIDATION = 1
    TEST = 2


SUBSET_NAMES = {
    **dict.fromkeys(["train", "training"], Subset.TRAIN),
    **dict.fromkeys(["val", "valid", "validation", "dev"], Subset.VALIDATION),
    **dict.fromkeys(["test", "testing"], Subset.TEST),
}


@dataclass(frozen=True, eq=False)
class Dataset:
    """Every image of a source.

    Attributes:
      x: [images, height, width, channels] of uint8, uint16 or float32. Volumes have a depth before
        the height, features are the channels of one pixel, and tokens are [images, length] int32.
      y: the labels, in one of the forms of `Task.of`.
      classes: the names of the classes, the labels or the regression targets.
      subset: [images], the `Subset` that the source gives each.
      site: [images] indices into `sites`, or -1 for an image of no site.
      patient: [images] indices into `patients`, or -1. A patient's images stay in one split.
      held_out: the sites that only test.
      white: the value of white in `x`, unless its values are in units of their own.
      coding: how files became numbers, as JSON values, so that new files are read alike.
      files: [images] names of the files that they came from.
      compromises: each choice of reading that all samples made together, and how to avoid it.
      roles: what each of the source's columns is used as.
    """

    x: Rows
    y: Rows
    classes: tuple[str, ...]
    subset: Rows = field(default_factory=lambda: np.zeros(0, np.int8))
    site: Rows | None = None
    sites: tuple[str, ...] = ()
    patient: Rows | None = None
    patients: tuple[str, ...] = ()
    held_out: tuple[int, ...] = ()
    white: int | None = None
    coding: dict[str, Any] = field(default_factory=dict)
    files: Rows | None = None
    compromises: dict[str, str] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)

    @property
    def task(self) -> Task:
        return Task.of(self.y)

    @property
    def segmentation(self) -> bool:
        return self.task is Task.SEGMENTATION

    @property
    def inputs(self) -> str:
        """tokens, features, images or volumes."""
        if self.x.shape[1:-1] == (1, 1):
            return "features"
        return {2: "tokens", 4: "images", 5: "volumes"}[self.x.ndim]

    @property
    def row_bytes(self) -> int:
        """Of one image and its label."""
        return int(self.x[0].nbytes + self.y[0].nbytes)

    def rows(self, subset: Subset) -> Rows:
        return np.flatnonzero(self.subset == subset)

    @cached_property
    def global_test(self) -> Rows:
        """The rows of the held-out sites, or else of the source's test set."""
        if self.site is None or not self.held_out:
            return self.rows(Subset.TEST)
        return np.flatnonzero(np.isin(self.site, self.held_out))

    @cached_property
    def groups(self) -> Rows | None:
        """`patient`, in which a sample of no known patient is one of its own."""
        if self.patient is None:
            return None
        return np.where(self.patient < 0, len(self.patients) + np.arange(len(self.y)), self.patient)

    @cached_property
    def client_sites(self) -> list[int]:
        """The sites with images to train on. The others only score the global model."""
        if self.site is None:
            return []
        return list(np.unique(self.site[self.subset == Subset.TRAIN]).tolist())

    @property
    def client_site_names(self) -> list[str]:
        return [self.sites[site] for site in self.client_sites]

    @cached_property
    def strata(self) -> Rows:
        """What partitions skew by: the (rarest) label, or a quartile of a row's labels."""
        y = self.y
        if self.task is Task.CLASSIFICATION:
            return y
        if self.task is Task.MULTILABEL:
            rarest_first = np.argsort(y.sum(0), kind="stable")
            return np.where(y.any(1), 1 + rarest_first[y[:, rarest_first].argmax(1)], 0)
        amount = y[:, 0]
        if self.task is Task.NEXT_TOKEN:
            amount = np.mean(y, axis=1, where=y < len(self.classes))
        if self.segmentation:
            amount = np.count_nonzero(((y > 0) & (y != IGNORED)).reshape(len(y), -1), axis=1)
        return np.searchsorted(np.quantile(amount, [0.25, 0.5, 0.75]), amount)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr((self.x.shape, self.x.dtype.name)).encode())
        for array in (self.x, self.y, self.subset, self.site, self.patient):
            digest.update(b"-" if array is None else np.ascontiguousarray(array).data)
        return digest.hexdigest()


def rows_by_code(codes: Rows) -> dict[int, Rows]:
    """The places of each value of the [n] `codes`, both in rising order."""
    order = np.argsort(codes, kind="stable")
    values, starts = np.unique(codes[order], return_index=True)
    return dict(zip(values.tolist(), np.split(order, starts)[1:], strict=True))


def encode(names: Sequence[Any] | Rows) -> tuple[Rows, tuple[str, ...]]:
    """Codes for `names`, in natural order, and the name of each code.

    007, 7 and 7.0 are one, and so are "No finding" and "no_finding". One letter keeps its case.
    """
    written, inverse = np.unique(np.asarray(names).astype(str), return_inverse=True)
    plain = (unicodedata.normalize("NFKC", name).strip() for name in written)
    tidy = [re.sub(r"^0*(\d+?)([.,]0+)?$", r"\1", name) for name in plain]
    spellings: dict[str, str] = {}
    tidy = [spellings.setdefault(_essence(name), name) for name in tidy]
    if twins := [name for name in spellings if name.isupper() and name.lower() in spellings]:
        warn(f"{twins[0]} and {twins[0].lower()} count as two names. If they are one, match them.")
    ordered = sorted(set(tidy), key=natural_order)
    codes = {name: code for code, name in enumerate(ordered)}
    return np.array([codes[name] for name in tidy], np.int32)[inverse], tuple(ordered)


def _essence(name: str) -> str:
    """Words, numbers and signs. A hyphen that joins two words is none of these."""
    return " ".join(_MEANINGFUL.findall(name.casefold() if name[1:] else name)) or name


def natural_order(name: str) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name
