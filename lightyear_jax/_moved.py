"""Import paths that users' code may hold from earlier releases, and where they lead now."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_FROM_FOLDER_TO_FOLDER = {
    ("core", "methods.rounds"): "federation method",
    ("core", "compute"): "jaxprs mapping samples",
    ("methods", "methods.rounds"): "client cohort peer_round rule server_round",
    ("methods", "methods.peer"): "balance dfedavg dfedsam dispfl dpsgd lightyear "
    "lightyear_guarded scclip",
    ("methods", "methods.server"): "afa asmr cfl ditto elastic fedavg feddyn fedprox fedvg krum "
    "median scaffold",
    ("methods", "methods.ntk"): "ntk_dfl ntk_fl",
    ("models", "models.zoo"): "cnn densenet efficientnet mlp resnet transunet unet vit",
}
MOVED = {
    f"lightyear_jax.{old}.{name}": f"lightyear_jax.{new}.{name}"
    for (old, new), names in _FROM_FOLDER_TO_FOLDER.items()
    for name in names.split()
} | {
    "lightyear_jax.models.pretrained": "lightyear_jax.models.weights.published",
    "lightyear_jax.network.attacks": "lightyear_jax.stages.attacks.catalogue",
    "lightyear_jax.runs.config": "lightyear_jax.config.parsing",
    "lightyear_jax.runs.inputs": "lightyear_jax.config.loading",
}


class _Redirect(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


sys.meta_path.append(_Redirect())
