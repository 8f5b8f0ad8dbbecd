"""The Python API: ``extract``, ``train`` and ``evaluate``."""
