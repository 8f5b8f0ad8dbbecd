"""Inference with a trained model, from clips to predictions."""
