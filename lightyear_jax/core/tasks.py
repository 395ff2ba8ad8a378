"""What a model is asked to predict, which the shape and the type of the labels tell."""

from enum import StrEnum
from typing import Any

ERRORS = ("mae", "rmse")
"""The metrics of which less is better."""
QUANTITIES = (*ERRORS, "r2")
"""The metrics that are no share of anything."""


class Task(StrEnum):
    CLASSIFICATION = "classification"
    SEGMENTATION = "segmentation"
    MULTILABEL = "multilabel"
    REGRESSION = "regression"

    @classmethod
    def of(cls, y: Any) -> "Task":
        """From [n] class indices, [n, *pixels] masks, [n, labels] flags or [n, targets] floats."""
        if y.ndim == 2:
            return cls.MULTILABEL if y.dtype == bool else cls.REGRESSION
        return cls.CLASSIFICATION if y.ndim == 1 else cls.SEGMENTATION

    @property
    def picks_one_class(self) -> bool:
        """Whether the outputs compete in a softmax."""
        return self in (Task.CLASSIFICATION, Task.SEGMENTATION)

    @property
    def labels(self) -> str:
        """The end of "The data has …"."""
        return {
            Task.CLASSIFICATION: "class labels",
            Task.SEGMENTATION: "masks",
            Task.MULTILABEL: "several labels a sample",
            Task.REGRESSION: "regression targets",
        }[self]
