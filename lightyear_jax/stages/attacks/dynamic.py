"""LIGHTYEAR's three attacks, in random turns."""

import jax
from jax import lax

from lightyear_jax.core.trees import Tree
from lightyear_jax.stages import Attack, Attacker, option
from lightyear_jax.stages.attacks.noise import Noise
from lightyear_jax.stages.attacks.random import Random
from lightyear_jax.stages.attacks.sign_flip import SignFlip


class Dynamic(Attack):
    """noise, sign_flip or random, drawn each round by each attacker."""

    reads_updates = False

    scale: float = option(Noise.scale, "the noise's standard deviation", ge=0)
    additive: bool = option(Noise.additive, "add the noise, instead of scaling it by the weight")

    def forge(self, attacker: Attacker) -> Tree:
        choice, key = jax.random.split(attacker.key)
        attacks = (Noise(scale=self.scale, additive=self.additive), SignFlip(), Random())
        turn = jax.random.randint(choice, (), 0, len(attacks))
        return lax.switch(turn, [attack.forge for attack in attacks], attacker.replace(key=key))
