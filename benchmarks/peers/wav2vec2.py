"""wav2vec 2.0 base on a directory of WAV files, each at its true length: wav2vec2.py DIRECTORY

This is the encoder of SpeechBrain's emotion model, whose own head costs next to nothing. Each core
takes a clip of its own, as in emocnn.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import soundfile
import torch
from transformers import Wav2Vec2Model

model = Wav2Vec2Model.from_pretrained("facebook/wav2vec2-base-960h").eval()
torch.set_num_threads(1)
# What emocnn's enable_fast_matmul does, so that the peer has it too.
if (flags := torch.cpu.get_capabilities()).get("avx512_bf16") and not flags.get("amx_bf16"):
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"


@torch.inference_mode()
def embed_file(file: Path) -> float:
    signal = torch.from_numpy(soundfile.read(file, dtype="float32")[0])
    return model((signal[None] - signal.mean()) / signal.std()).last_hidden_state.mean().item()


with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor:
    print(*executor.map(embed_file, sorted(Path(sys.argv[1]).glob("*.wav"))), sep="\n")
