"""Feature sets, their cache, and feature extraction from clips."""
