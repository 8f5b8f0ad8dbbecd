"""Cross-validation, evaluation of pretrained models, and their metrics."""
