"""`make check-device`: whether rounds on an accelerator are right, and how fast they are."""
