"""From a config's `[model]` table, or a user's object, to a `Model`."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from lightyear_jax.compute import jaxprs
from lightyear_jax.core.errors import InputError
from lightyear_jax.core.tasks import Task
from lightyear_jax.host import plugins
from lightyear_jax.models import modes
from lightyear_jax.models.adapter import LinenModel, Model
from lightyear_jax.models.projected import ProjectedModel
from lightyear_jax.models.zoo.densenet import DenseNet121
from lightyear_jax.models.zoo.efficientnet import EfficientNetB0
from lightyear_jax.models.zoo.resnet import ResNet18, ResNet50
from lightyear_jax.models.zoo.small import CNN, LSTM, MLP
from lightyear_jax.models.zoo.transunet import TransUNet
from lightyear_jax.models.zoo.unet import UNet
from lightyear_jax.models.zoo.vit import ViT

MODELS: dict[str, type[nn.Module]] = {
    "mlp": MLP,
    "cnn": CNN,
    "resnet18": ResNet18,
    "resnet50": ResNet50,
    "densenet121": DenseNet121,
    "efficientnet_b0": EfficientNetB0,
    "vit": ViT,
    "unet": UNet,
    "transunet": TransUNet,
    "lstm": LSTM,
}
_OF_IMAGES = tuple(name for name in MODELS if name != "lstm")
READERS = {
    "images": _OF_IMAGES,
    "features": _OF_IMAGES,
    "volumes": ("cnn", "unet", "mlp"),
    "tokens": ("lstm",),
}
"""The built-in models for each kind of input."""

# Compiled rounds are found again by the identity of their model, so equal requests share one.
_built: dict[Any, Model] = {}


def create(
    source: Any,
    options: Mapping[str, Any],
    classes: int,
    image: tuple[int, ...],
    projection: int | None = None,
    on_cpu: bool | None = None,
    precision: str | None = None,
) -> Model:
    """The model of a linen or NNX module, or of a factory of one, for images of shape `image`."""

    def build() -> Model:
        if projection is None:
            model = _adapt(source, {"num_classes": classes, **options}, image)
        else:
            model = ProjectedModel(create(source, options, classes, (1, 1, projection)), image)
        model.on_cpu, model.precision = on_cpu, precision
        return model

    if not inspect.isfunction(source) and not inspect.isclass(source):
        return build()  # an object can change under us
    request = (source, repr(options), classes, image, projection, on_cpu, precision)
    if request not in _built:
        _built[request] = build()
    return _built[request]


def with_vocabulary(source: Any, options: Mapping[str, Any], size: int | None) -> dict[str, Any]:
    """`options`, and the data's `vocab_size` for a factory that takes one."""
    if size is None or is_module(source) or not callable(source):
        return dict(options)
    if options.get("vocab_size", size) < size:
        raise InputError(f"The data has tokens up to {size - 1}. Raise model.vocab_size to {size}.")
    is_taken = "vocab_size" in plugins.signature_of(source).parameters
    return ({"vocab_size": size} if is_taken else {}) | dict(options)


def is_module(source: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # slow to import, and loaded already if the model uses it
    return isinstance(source, nn.Module) or (nnx is not None and isinstance(source, nnx.Module))


def check_output(model: Model, classes: int, task: Task) -> None:
    """Refuse a model that does not give one logit a class, for each image or each pixel."""
    with plugins.blame_user_code():
        if not model.shapes.get("params"):
            raise InputError("The model has no parameters to train. Choose another model.name.")
        output = jax.eval_shape(model.forward, model.shapes, model.example, None)[0]
    pixels = model.input_shape[:-1] if task is Task.SEGMENTATION else ()
    found = getattr(output, "shape", type(output).__name__)
    if task is Task.NEXT_TOKEN:  # a vocabulary may have tokens that the data lacks
        pixels, classes = model.input_shape, max([classes, *getattr(output, "shape", ())[2:]])
    wanted = (1, *pixels, classes)
    is_sigmoid = task.picks_one_class and (classes, found) == (2, (1, *pixels, 1))
    if found != wanted and not is_sigmoid:
        example = "lstm" if model.takes_tokens else "unet" if pixels else "cnn"
        raise InputError(
            f"The data has {task.labels}, so one sample must give logits of shape {wanted}, but "
            f"the model gives {found}. Choose a model for this task, such as model.name = "
            f"{example}."
        )


def _adapt(source: Any, arguments: dict[str, Any], image: tuple[int, ...]) -> Model:
    if isinstance(source, nn.Module):
        return LinenModel(source, image)
    if is_module(source):
        from lightyear_jax.models.nnx_adapter import NnxModel, copier

        return NnxModel(copier(source), image)
    if not callable(source):
        raise InputError(
            f"A model must be a Flax linen or NNX module, not {type(source).__name__}. "
            "Pass one, or return one from the factory."
        )
    factory: Callable[..., Any] = partial(plugins.call, source, section="model")
    taken = plugins.signature_of(source).parameters
    if "vocab_size" in taken and not _takes(taken, "num_classes"):  # as a language model does
        arguments = {name: one for name, one in arguments.items() if name != "num_classes"}
    if inspect.isclass(source):  # its mode is set for each call
        arguments = modes.flags(plugins.required(source), train=False) | arguments
    if "rngs" in taken:
        from lightyear_jax.models.nnx_adapter import NnxModel

        return NnxModel(lambda rngs: factory({**arguments, "rngs": rngs}), image)
    return _adapt(factory(arguments), arguments, image)


def _takes(parameters: Mapping[str, inspect.Parameter], name: str) -> bool:
    return name in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values())


def looks_up_its_input(model: Model) -> bool:
    """Whether its integer input, before it becomes a float, indexes a table or is made one-hot."""
    program = jaxprs.trace_flat(
        lambda x, variables: model.forward(variables, x, None)[0], model.example, model.shapes
    )
    tokens = {id(program.jaxpr.invars[0])}
    for eqn in program.jaxpr.eqns:
        reads = [id(var) in tokens for var in eqn.invars]
        if eqn.primitive in (lax.gather_p, lax.dynamic_slice_p) and any(reads[1:]):
            return True
        if any(reads):
            if eqn.primitive in (lax.eq_p, lax.scan_p):
                return True
            tokens.update(id(var) for var in eqn.outvars if _is_integer(var))
    return False


def _is_integer(var: Any) -> bool:
    return bool(jnp.issubdtype(var.aval.dtype, jnp.integer))
