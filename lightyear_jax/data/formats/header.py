"""What a file says of its pixels before they are decoded."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lightyear_jax.data.dataset import Rows


class Grid(NamedTuple):
    """[depth, height, width] voxels, and the affine from their indices to RAS millimetres."""

    size: tuple[int, ...]
    affine: Rows


class Header(NamedTuple):
    """An image's upright sides, and NumPy's name for the type that its numbers are read as.

    Attributes:
      white: the top of the range that it declares, if it does.
      has_window: None unless it is a grey DICOM file.
      orientation: the EXIF orientation that reading undoes.
    """

    size: tuple[int, ...]
    channels: int
    dtype: str
    white: int | None
    is_scan: bool = False
    grid: Grid | None = None
    has_window: bool | None = None
    tags: Mapping[str, str] = {}
    orientation: int = 1

    @property
    def extent(self) -> Rows | None:
        """A volume's sides in millimetres."""
        if self.grid is None or len(self.size) < 3:
            return None
        return np.asarray(np.linalg.norm(self.grid.affine[:3, :3], axis=0) * self.size)

    def white_under(self, window: Any, bits: int | None) -> int | None:
        """The value of white once it is read in this window."""
        is_windowed = self.has_window if window == "file" else window not in (None, "none")
        if self.is_scan and is_windowed:
            return 1
        return 2**bits - 1 if bits and (self.white or 0) > 255 else self.white
