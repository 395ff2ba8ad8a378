"""LIGHTYEAR's choice of neighbours."""

from functools import partial
from typing import ClassVar, Literal, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from lightyear_jax.core import trees
from lightyear_jax.core.errors import InputError, refuse_new, warn
from lightyear_jax.core.tasks import Task
from lightyear_jax.core.trees import Tree, Variables
from lightyear_jax.kernels import alignment
from lightyear_jax.methods import Peer, PeerRule, option
from lightyear_jax.methods.parts.damping import Damping, Form, form_option, gamma_option
from lightyear_jax.methods.rounds.gathering import Gathering, Scorer
from lightyear_jax.methods.rounds.rule import RunFacts
from lightyear_jax.training import metrics


class AgreementRule(PeerRule):
    """A damped average over the neighbours whose score is at least τ."""

    relies_on_score: ClassVar[bool] = True  # no guard judges the neighbours after it

    gamma: float = gamma_option()
    aggregation: Form = form_option()
    tau: float = option(0.6, "the least agreement that is accepted", ge=-1, le=1)
    score: Literal["logits", "softmax", "full", "calibration", "cosine"] = option(
        "logits", "how agreement is measured"
    )
    layer: str | None = option(None, "the final layer's name; unset: found in the model")
    rows: int = option(1024, "most validation samples, or pixels, in a kernel", ge=3, le=32_768)

    @property
    def damping(self) -> Damping:
        return Damping(self.gamma, self.aggregation, self.shared_floats)

    def scorer(self, peer: Peer) -> Scorer:
        compare = {"cosine": self._cosine, "calibration": self._calibration}
        score = compare.get(self.score, self._alignment)(peer)
        return lambda theirs: jnp.where(trees.is_finite(theirs), score(theirs), jnp.nan)

    def select(self, peer: Peer, scores: Array) -> Array:
        return scores >= self.tau

    def choose(self, gathering: Gathering, scores: Array) -> Array:
        """[clients, degree] flags of every S_i."""
        return jnp.asarray(gathering.each(self.select, scores) & gathering.exchange.mask)

    def combine(self, gathering: Gathering) -> tuple[Tree, Array, Array]:
        scores = gathering.scores(self.scorer)
        return *self.damping.average(gathering, self.choose(gathering, scores)), scores

    def resolve(self, facts: RunFacts) -> Self:
        model = facts.trainer.model
        if self.score in ("softmax", "calibration") and not facts.task.picks_one_class:
            raise InputError(
                f"The data has {facts.task.labels}, and method.score = {self.score} needs a "
                "softmax over classes. Use logits."
            )
        if self.layer is not None:
            model.whole.anatomy.parameters([self.layer])
        is_blind = self.score == "logits" and self.layer is None and bool(model.frozen)
        is_blind = is_blind and model.final_parameters == model.anatomy.parameters()
        if is_blind and self.relies_on_score:
            other = "method.score = softmax, or " * facts.task.picks_one_class
            refuse_new(
                "Only the final layer is shared, which method.score = logits cannot see: every "
                f"neighbour would agree. Use {other}lightyear_guarded."
            )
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
        segmentation = Task.of(peer.validation.y) is Task.SEGMENTATION
        samples = peer.validation.head(-(-self.rows // (alignment.PIXELS if segmentation else 1)))
        x, chunk = samples.standardised(samples.x), samples.chunk if samples.lockstep else None

        def signature(model: Variables) -> alignment.Signature:
            score: alignment.Score = self.score  # type: ignore[assignment]
            network = peer.trainer.model
            if score != "full":  # the final layer has a kernel even if it is frozen or personal
                network, model = network.whole, network.complete(model)
            return alignment.signature(network, model, x, samples.real, self.layer, score, chunk)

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
