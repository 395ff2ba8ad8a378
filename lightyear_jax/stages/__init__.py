"""What happens to models between training and aggregation: subclass `Stage` or `Attack`."""

from lightyear_jax.core.options import option
from lightyear_jax.stages.attack import Attack, Attacker
from lightyear_jax.stages.defence import Defence
from lightyear_jax.stages.stage import Context, Messages, Stage

__all__ = ["Attack", "Attacker", "Context", "Defence", "Messages", "Stage", "option"]
