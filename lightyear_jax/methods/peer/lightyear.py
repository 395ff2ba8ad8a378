"""LIGHTYEAR (Konstantin, Zachow and Mukhopadhyay, 2026)."""

from lightyear_jax.methods.parts.agreement import AgreementRule


class Lightyear(AgreementRule):
    """Average with neighbours whose tangent kernel on your validation data agrees with yours."""
