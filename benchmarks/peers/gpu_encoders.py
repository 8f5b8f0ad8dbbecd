"""A transformers encoder on a directory of WAV files: gpu_encoders.py MODEL DIRECTORY DEVICE

MODEL is whisper-large, padded to 30 s, or wav2vec2, at true length. Both have emocnn's advantages:
half precision, fused attention, batches sorted by length, as many loader processes (at least 8),
and no synchronization before the end. Whisper runs only 24 blocks, and loads no decoder.
"""

import os
import sys
from pathlib import Path

import soundfile
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import Wav2Vec2Model, WhisperFeatureExtractor, WhisperForAudioClassification

WHISPER_REPOSITORY = "openai/whisper-large-v3-turbo"
WAV2VEC2_REPOSITORY = "facebook/wav2vec2-base-960h"
model_name, directory, device = sys.argv[1:]
is_whisper, options = model_name == "whisper-large", {"attn_implementation": "sdpa"}
extractor = WhisperFeatureExtractor.from_pretrained(WHISPER_REPOSITORY) if is_whisper else None


def load_batch(files: list[Path]) -> torch.Tensor:
    signals = [soundfile.read(file, dtype="float32")[0] for file in files]
    if extractor:
        return extractor(signals, sampling_rate=16_000, return_tensors="pt").input_features.half()
    normalized = [torch.from_numpy((x - x.mean()) / (x.std() + 1e-7)) for x in signals]
    return pad_sequence(normalized, batch_first=True).half()


loader = DataLoader(
    sorted(Path(directory).glob("*.wav"), key=os.path.getsize),
    batch_size=32 if is_whisper else 128,
    collate_fn=load_batch,
    num_workers=min(max(8, len(os.sched_getaffinity(0))), 16),
    multiprocessing_context="fork",  # The other methods would import torch in each process.
    pin_memory=device == "cuda",
)
batches = iter(loader)  # The loader processes work while the model loads.
if is_whisper:
    model = WhisperForAudioClassification.from_pretrained(
        WHISPER_REPOSITORY, encoder_layers=24, dtype=torch.float16, **options
    ).encoder
else:
    model = Wav2Vec2Model.from_pretrained(WAV2VEC2_REPOSITORY, dtype=torch.float16, **options)
model.to(device).eval()
with torch.inference_mode():
    outputs = [model(x.to(device, non_blocking=True))[0].mean((1, 2)) for x in batches]
print(*torch.cat(outputs).tolist(), sep="\n")
