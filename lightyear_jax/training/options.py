"""The `[train]` table."""

from typing import Literal

from lightyear_jax.core.options import Options, option

Augmentation = Literal["flip", "vflip", "rotate", "crop"]
Loss = Literal["cross_entropy", "focal", "dice", "cross_entropy_dice"]


class TrainOptions(Options):
    optimizer: Literal["adam", "adamw", "sgd", "rmsprop", "adagrad", "lion"] = option(
        "adam", "the local optimiser, from optax"
    )
    lr: float = option(1e-3, "learning rate", ge=0)
    lr_decay: float = option(1.0, "factor on the learning rate, once a round", gt=0, le=1)
    momentum: float | None = option(None, "momentum of sgd and rmsprop", traced=True, ge=0, lt=1)
    weight_decay: float | None = option(
        None, "L2 coefficient; decoupled for adamw and lion", traced=True, ge=0
    )
    clip_norm: float | None = option(None, "largest norm of a gradient", traced=True, gt=0)
    batch_size: int = option(32, "samples a step", ge=1, le=65_536)
    epochs: int = option(1, "passes over a client's data each round", ge=1, le=1_000_000)
    loss: Loss = option("cross_entropy", "the dice losses are for segmentation")
    focal_exponent: float = option(2.0, "exponent of the focal loss", ge=0)
    class_weights: Literal["none", "balanced"] | tuple[float, ...] = option(
        "none", "balanced inverts each client's training frequencies", ge=0
    )
    augment: tuple[Augmentation, ...] = option((), "random transforms, applied on the device")
    precision: Literal["float32", "bfloat16"] = option("float32", "type of the training passes")

    @property
    def unused(self) -> set[str]:
        """The keys that mean nothing with this optimiser and loss."""
        used = {
            "momentum": self.optimizer in ("sgd", "rmsprop"),
            "focal_exponent": self.loss == "focal",
        }
        return {key for key, is_used in used.items() if not is_used}
