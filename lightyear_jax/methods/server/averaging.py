"""Weighted means of updates, by size or by FedVG's validation gradients."""

from collections import defaultdict
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from lightyear_jax.methods import (
    Cohort,
    Needs,
    Samples,
    ServerRule,
    Trainer,
    Tree,
    Variables,
    option,
    spectral_norm,
    trees,
)

Weighting = Literal["size", "uniform", "fedvg"]


class AveragingRule(ServerRule):
    """A rule that takes a weighted mean of the updates, and so can take FedVG's weights.

    Those are s_k ∝ 1/(G_k + 1e-8), where G_k is the mean over tensors of the norm of the validation
    loss's gradient at θ_k. A subclass that reads more of a cohort than such a mean must unset
    `needs.fixed_sum`.

    >>> AveragingRule().needs.fixed_sum, AveragingRule(weighting="fedvg").needs.fixed_sum
    (True, False)
    """

    weighting: Weighting = option(
        "size", "weights of the updates: by sample count, equal, or FedVG's"
    )
    norm: Literal["l1", "l2", "spectral", "delta"] = option("l1", "FedVG's norm of a tensor")
    granularity: Literal["model", "block", "tensor"] = option("model", "what shares a FedVG weight")
    mode: Literal["evaluation", "training"] = option(
        "evaluation", "the model's mode for FedVG's gradient; its authors use training"
    )
    blend: float = option(
        0.0, "with fedvg weighting, the share that stays with the sample counts", ge=0, le=1
    )

    @property
    def needs(self) -> Needs:
        return super().needs.but(
            shared_validation=self.weighting == "fedvg" and self.norm != "delta",
            validation_by_client=self.mode == "training",
            fixed_sum=self.weighting != "fedvg",
        )

    @property
    def unused(self) -> set[str]:
        return set() if self.weighting == "fedvg" else {"norm", "granularity", "mode", "blend"}

    def weigh(self, cohort: Cohort) -> Tree:
        if self.weighting != "fedvg":
            return trees.normalised(
                cohort.sizes if self.weighting == "size" else 1 + 0 * cohort.sizes
            )
        common = (cohort.trainer, cohort.validation, cohort.key)
        norms = cohort.each(self._norms, cohort.models, cohort.updates, shared=common)
        norms = trees.named_leaves(norms)
        usable = cohort.finite & jnp.isfinite(jnp.stack(list(norms.values()))).all(0)
        # A norm of zero, as of an idle client's update, would take all the weight.
        usable &= jnp.stack(list(norms.values())).any(0)
        groups = defaultdict(list)
        for name, norm in norms.items():
            groups[self._group(name)].append(norm)

        def weights(group: list[Array]) -> Array:
            scores = jnp.where(usable, 1 / (jnp.stack(group).mean(0) + 1e-8), 0)
            return (1 - self.blend) * trees.normalised(scores) + self.blend * cohort.by_size(usable)

        shared = {name: weights(group) for name, group in groups.items()}
        return trees.rebuilt(cohort.updates, (shared[self._group(n)] for n in norms))

    def _norms(
        self, model: Variables, update: Tree, trainer: Trainer, validation: Samples, key: Array
    ) -> Tree:
        if self.norm == "delta":
            measured = update
        elif self.mode == "training":
            measured = trainer.training_gradient(key, model, validation)
        else:
            measured = trainer.gradient(model, validation)
        return jax.tree.map(self._norm, measured)

    def _norm(self, tensor: Array) -> Array:
        if self.norm == "l1":
            return jnp.abs(tensor).sum()
        if self.norm == "spectral" and tensor.ndim > 1:
            return spectral_norm(tensor.reshape(-1, tensor.shape[-1]))
        return trees.norm(tensor)

    def _group(self, name: str) -> str:
        """A block is a top-level submodule of the model."""
        return {"model": "", "block": name.partition("/")[0], "tensor": name}[self.granularity]
