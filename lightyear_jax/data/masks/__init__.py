"""From the values that masks hold to classes, and back."""
