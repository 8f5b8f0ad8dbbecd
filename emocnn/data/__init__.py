"""Clips, their labels and splits, and the manifests and feature files that describe them."""
