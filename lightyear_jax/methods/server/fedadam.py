"""FedAdam (Reddi et al., 2021)."""

from collections.abc import Mapping
from typing import Any, ClassVar

from lightyear_jax.methods.parts.averaging import AveragingRule


class FedAdam(AveragingRule):
    """FedAvg, with Adam at the server."""

    server_defaults: ClassVar[Mapping[str, Any]] = {"optimizer": "adam", "lr": 0.01}
