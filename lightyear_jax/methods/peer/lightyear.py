"""LIGHTYEAR (Konstantin, Zachow and Mukhopadhyay, 2026)."""

from functools import partial
from typing import Literal, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError, warn
from lightyear_jax.core.options import option
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.kernels import alignment
from lightyear_jax.methods.rounds.peer_round import Gathering, Peer, PeerRule, Scorer
from lightyear_jax.methods.rounds.rule import RunFacts
from lightyear_jax.training import metrics


class DampedAverage(PeerRule):
    """θ_i ← θ_i + γᵗ Σ_{j∈S_i} (θ_j − θ_i) / (|S_i| + 1), over a selected set S_i.

    The paper's form divides by |S_i|, and starts from the previous aggregate instead of the
    just-trained θ_i. In both, a client with an empty S_i keeps its trained model.
    """

    gamma: float = option(0.95, "γ: the step towards the neighbours is γ^round", gt=0, le=1)
    aggregation: Literal["code", "paper"] = option(
        "code", "the authors' code's form, or the paper's"
    )

    def select(self, peer: Peer, scores: Array) -> Array:
        """[degree] flags of S_i."""
        raise NotImplementedError

    def choose(self, gathering: Gathering, scores: Array) -> Array:
        """[clients, degree] flags of every S_i."""
        return jnp.asarray(gathering.each(self.select, scores) & gathering.exchange.mask)

    def weight(self, round: Array, selected: Array) -> Array:
        """The weight of each of `selected` neighbours."""
        divisor = selected + 1 if self.aggregation == "code" else jnp.maximum(selected, 1)
        return jnp.asarray(self.gamma**round / divisor)

    def base(self, peer: Peer, selected: Array) -> Tree:
        """The model that the step starts from, for one peer or for a stack."""
        if self.aggregation == "code":
            return self.shared_floats(peer.model)
        return self.shared_floats(trees.where(selected > 0, peer.start, peer.model))

    def combine(self, gathering: Gathering) -> tuple[Tree, Array, Array]:
        scores = gathering.scores(self.scorer)
        chosen = self.choose(gathering, scores)
        peers, selected = gathering.peers, chosen.sum(1)
        weights = jnp.where(chosen, self.weight(peers.round, selected)[:, None], 0)
        return gathering.exchange.mix(self.base(peers, selected), weights), weights, scores


class Lightyear(DampedAverage):
    """Average with neighbours whose tangent kernel on your validation data agrees with yours."""

    tau: float = option(0.6, "τ: the least agreement that is accepted", ge=-1, le=1)
    score: Literal["logits", "softmax", "full", "calibration", "cosine"] = option(
        "logits", "how agreement is measured"
    )
    layer: str | None = option(None, "the final layer's name; unset: found in the model")
    rows: int = option(1024, "most validation samples, or pixels, in a kernel", ge=3, le=32_768)

    def scorer(self, peer: Peer) -> Scorer:
        compare = {"cosine": self._cosine, "calibration": self._calibration}
        score = compare.get(self.score, self._alignment)(peer)
        return lambda theirs: jnp.where(trees.is_finite(theirs), score(theirs), jnp.nan)

    def select(self, peer: Peer, scores: Array) -> Array:
        return scores >= self.tau

    def resolve(self, facts: RunFacts) -> Self:
        if self.layer is not None:
            facts.trainer.model.anatomy.parameters([self.layer])
        least = self.least_validation(facts.segmentation)
        short = np.flatnonzero(facts.validation_sizes < least)
        remedy = "Raise the validation share of data.split, or give the clients more data."
        if len(short) == facts.clients:
            raise InputError(
                f"No client has the {least} validation samples that it needs. {remedy}"
            )
        if len(short):
            warn(
                f"{len(short)} of {facts.clients} clients have fewer than {least} validation "
                f"samples, too few to judge a neighbour, so they train alone. {remedy}"
            )
        return self

    def least_validation(self, segmentation: bool) -> int:
        """Any two centred kernels on two samples align perfectly, so a kernel needs three."""
        return {"cosine": 0, "calibration": 1}.get(self.score, 1 if segmentation else 3)

    def _alignment(self, peer: Peer) -> Scorer:
        segmentation = peer.validation.y.ndim > 1
        samples = peer.validation.head(-(-self.rows // (alignment.PIXELS if segmentation else 1)))
        x, chunk = samples.standardised(samples.x), samples.chunk if samples.lockstep else None

        def signature(model: Variables) -> alignment.Signature:
            score: alignment.Score = self.score  # type: ignore[assignment]
            return alignment.signature(
                peer.trainer.model, model, x, samples.real, self.layer, score, chunk
            )

        own, enough = signature(peer.model), samples.size >= self.least_validation(segmentation)
        return lambda theirs: jnp.where(enough, own.alignment(signature(theirs)), jnp.nan)

    def _calibration(self, peer: Peer) -> Scorer:
        def profile(model: Variables) -> Array:
            return metrics.calibration(partial(peer.trainer.model.logits, model), peer.validation)

        own = profile(peer.model)
        return lambda theirs: jnp.maximum(0, 1 - jnp.abs(own - profile(theirs))).mean()

    def _cosine(self, peer: Peer) -> Scorer:
        own = peer.model["params"]
        length = trees.norm(own)
        return lambda theirs: (
            trees.dot(own, theirs["params"]) / length / trees.norm(theirs["params"])
        )
