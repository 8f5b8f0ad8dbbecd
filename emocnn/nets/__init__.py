"""Network architectures as torch modules, and their output heads and metrics."""
