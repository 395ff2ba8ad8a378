"""FedYogi (Reddi et al., 2021)."""

from collections.abc import Mapping
from typing import Any, ClassVar

from lightyear_jax.methods.parts.averaging import AveragingRule


class FedYogi(AveragingRule):
    """FedAvg, with Yogi at the server."""

    server_defaults: ClassVar[Mapping[str, Any]] = {"optimizer": "yogi", "lr": 0.01}
