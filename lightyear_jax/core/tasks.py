"""What a model is asked to predict, which the shape and the type of the labels tell."""

from enum import StrEnum
from typing import Any

ERRORS = ("mae", "rmse", "perplexity")
"""The metrics of which less is better."""
QUANTITIES = (*ERRORS, "r2")
"""The metrics that are no share of anything."""


class Task(StrEnum):
    CLASSIFICATION = "classification"
    SEGMENTATION = "segmentation"
    MULTILABEL = "multilabel"
    REGRESSION = "regression"
    NEXT_TOKEN = "next_token"

    @classmethod
    def of(cls, y: Any) -> "Task":
        """From [n] classes, [n, *pixels] masks, or [n, k] flags, floats or next tokens."""
        if y.ndim == 2:
            kinds = {"b": cls.MULTILABEL, "i": cls.NEXT_TOKEN}
            return kinds.get(y.dtype.kind, cls.REGRESSION)
        return cls.CLASSIFICATION if y.ndim == 1 else cls.SEGMENTATION

    @property
    def picks_one_class(self) -> bool:
        """Whether the outputs compete in a softmax."""
        return self in (Task.CLASSIFICATION, Task.SEGMENTATION, Task.NEXT_TOKEN)

    @property
    def labels(self) -> str:
        """The end of "The data has …"."""
        return {
            Task.CLASSIFICATION: "class labels",
            Task.SEGMENTATION: "masks",
            Task.MULTILABEL: "several labels a sample",
            Task.REGRESSION: "regression targets",
            Task.NEXT_TOKEN: "a next token at each position",
        }[self]
