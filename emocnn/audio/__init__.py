"""Audio decoding, channel handling, voice activity detection (VAD), chunking and augmentation."""

SAMPLE_RATE = 16_000
