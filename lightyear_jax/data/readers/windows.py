"""The range of a scan's values that is spread from black to white."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from scipy.special import expit

from lightyear_jax.data.dataset import Rows

Window = Literal["file", "none"] | Sequence[float]
"""Each file's own, none, or a centre and a width."""


def apply(values: Rows, centre: float, width: float, curve: str = "LINEAR") -> Rows:
    """From 0 to 1, by the formulas of DICOM's part 3, C.11.2.1.2 and C.11.2.1.3."""
    if curve == "SIGMOID":
        return np.asarray(expit(4 * (values - centre) / width), np.float32)
    if curve != "LINEAR_EXACT":
        centre, width = centre - 0.5, max(width - 1, 1e-6)
    return np.asarray(np.clip((values - centre) / width + 0.5, 0, 1), np.float32)
