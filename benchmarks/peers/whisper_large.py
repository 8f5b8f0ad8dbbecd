"""Whisper large v3's encoder on WAV files: whisper_large.py DIRECTORY padded|true-length

It has emocnn's advantages where transformers allows them: only the first 24 blocks run, the decoder
is not loaded, and each core takes one clip. ``padded`` is the 30 s that transformers requires.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import soundfile
import torch
from torch.nn.functional import gelu
from transformers import WhisperFeatureExtractor, WhisperForAudioClassification

REPOSITORY = "openai/whisper-large-v3-turbo"
is_padded = sys.argv[2] == "padded"
extractor = WhisperFeatureExtractor.from_pretrained(REPOSITORY)
encoder = WhisperForAudioClassification.from_pretrained(
    REPOSITORY, encoder_layers=24, dtype=torch.float32
).encoder.eval()
torch.set_num_threads(1)
# What emocnn's enable_fast_matmul does, so that the peer has it too.
if (flags := torch.cpu.get_capabilities()).get("avx512_bf16") and not flags.get("amx_bf16"):
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"


@torch.inference_mode()
def embed_file(file: Path) -> float:
    signal, rate = soundfile.read(file, dtype="float32")
    padding = "max_length" if is_padded else False
    mel = extractor(signal, sampling_rate=rate, padding=padding, return_tensors="pt").input_features
    if is_padded:
        return encoder(mel).last_hidden_state.mean().item()
    # The encoder's own forward method refuses any other length.
    states = gelu(encoder.conv2(gelu(encoder.conv1(mel)))).mT
    states = states + encoder.embed_positions.weight[: states.shape[1]]
    for layer in encoder.layers:
        states = layer(states, None)
    return states.mean().item()


with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor:
    print(*executor.map(embed_file, sorted(Path(sys.argv[1]).glob("*.wav"))), sep="\n")
