"""Measurements of accuracy and speed. Run them as modules from the root of a checkout."""
