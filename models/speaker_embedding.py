"""Trains the speaker embedding of ``--diarize``: ``python -m models.speaker_embedding DATA``.

The loss is contrastive. A positive pair is two disjoint crops of one Common Voice clip, or two
clips of one actor, so that the embedding ignores both the words and the emotion.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy.linalg
import torch
from torch import Tensor, nn
from torch.nn import functional

from emocnn.audio.vad import compute_running_max
from emocnn.features.speaker_embedding import (
    GRAPH_PATH,
    MEL_BAND_COUNT,
    TELEPHONE_BAND_COUNT,
    compute_telephone_mel,
)
from emocnn.utils.onnx_graph import export_graph
from emocnn.utils.tensors import Floats
from models.data import DataRoot, read_audio

SPEAKERS_PER_BATCH = {"commonvoice": 46, "speechocean": 8, "crema-d": 42}
HELD_OUT_FOLD = "6"
STEP_COUNT, CROP_FRAMES, EMBEDDING_SIZE = 1000, 128, 48

_FRAME_STRIDE = 4
_UNITS_PER_DB = 1 / 40  # The scale of compute_log_mel.
_SPEECH_RANGE_DB, _SPEECH_RADIUS_FRAMES = 25, 8
_MARGIN, _LOGIT_SCALE = 0.1, 15

type Speakers = dict[str, list[list[Floats]]]  # Corpus -> speaker -> clip -> spectrogram.


class SpeakerEncoder(nn.Module):
    """A time-delay network with statistics pooling: (batch, frames, bands) -> unit vectors."""

    def __init__(self) -> None:
        super().__init__()
        sizes = ((_FRAME_STRIDE * TELEPHONE_BAND_COUNT, 192), (2 * 192, 128), (128, 256))
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU(), nn.BatchNorm1d(outputs))
            for inputs, outputs in sizes
        )
        self.output = nn.Sequential(nn.BatchNorm1d(512), nn.Linear(512, EMBEDDING_SIZE))
        self.whitening: nn.Module = nn.Identity()

    def forward(self, mel: Tensor) -> Tensor:
        batch_size, step_count = mel.shape[0], mel.shape[1] // _FRAME_STRIDE
        states = mel - mel.amax(2, keepdim=True).mean(1, keepdim=True)
        states = states[:, : step_count * _FRAME_STRIDE].reshape(batch_size, step_count, -1)
        for index, layer in enumerate(self.layers):
            if index == 1:
                states = torch.cat([states[:, :-1], states[:, 1:]], 2)
            states = layer(states.flatten(0, 1)).reshape(batch_size, states.shape[1], -1)
        mean = states.mean(1)
        deviation = ((states - mean[:, None]).square().mean(1) + 1e-4).sqrt()
        embedding = functional.normalize(self.output(torch.cat([mean, deviation], 1)))
        whitened: Tensor = self.whitening(embedding)
        return whitened


def load_speakers(data_root: DataRoot) -> Speakers:
    speakers: Speakers = {}
    for corpus in SPEAKERS_PER_BATCH:
        mels = defaultdict(list)
        for clip in data_root.load_clips(corpus):
            if clip.fold != HELD_OUT_FOLD:
                mels[clip.speaker].append(trim_pauses(compute_telephone_mel(read_audio(clip.file))))
        speakers[corpus] = list(mels.values())
    return speakers


def trim_pauses(mel: Floats) -> Floats:
    levels = mel.max(axis=1) - mel.min()
    threshold = levels.max() - _SPEECH_RANGE_DB * _UNITS_PER_DB
    return np.asarray(mel[compute_running_max(levels, _SPEECH_RADIUS_FRAMES) >= threshold])


def sample_pairs(speakers: Speakers, rng: np.random.Generator) -> Tensor:
    """Return augmented crops of shape (speakers, 2, frames, bands)."""
    crops = []
    for corpus, speaker_count in SPEAKERS_PER_BATCH.items():
        for index in rng.choice(len(speakers[corpus]), speaker_count, replace=False):
            if len(clips := speakers[corpus][index]) == 1:
                clips = np.array_split(np.roll(clips[0], rng.integers(len(clips[0])), axis=0), 2)
            for mel in (clips[i] for i in rng.choice(len(clips), 2, replace=False)):
                start = rng.integers(max(1, len(mel) - CROP_FRAMES))
                crops.append(mel.take(start + np.arange(CROP_FRAMES), axis=0, mode="wrap"))
    pairs = torch.from_numpy(np.stack(crops)).float().unflatten(0, (-1, 2))
    return _augment_channel(_warp_frequencies(pairs))


def _warp_frequencies(pairs: Tensor) -> Tensor:
    """Scale each pair's frequencies by up to 10%, which makes a new speaker of it."""
    log_step = np.log(6.4) / 27  # Slaney's scale.
    mels = torch.linspace(0, 15 + np.log(8) / log_step, MEL_BAND_COUNT + 2)[1:-1]
    hertz = torch.where(mels < 15, mels / 15, (log_step * (mels - 15)).exp())[:TELEPHONE_BAND_COUNT]
    warped = hertz * torch.empty(len(pairs), 1).uniform_(0.9, 1.1)
    bands = torch.arange(TELEPHONE_BAND_COUNT)
    sources = torch.from_numpy(np.interp(warped, hertz, bands)).float()
    weights = (1 - (bands[:, None] - sources[:, None]).abs()).clamp(min=0)
    return (pairs.flatten(1, 2) @ weights).reshape(pairs.shape)


def _augment_channel(pairs: Tensor) -> Tensor:
    """Add noise and equalization to each crop, and one band limit to the whole batch."""
    bands, shape = torch.linspace(0, 1, TELEPHONE_BAND_COUNT), (len(pairs), 2, 1, 1)
    cosines = (torch.pi * torch.arange(1, 5)[:, None] * bands).cos()
    decibels = pairs / _UNITS_PER_DB + 1.5 * torch.randn(*shape[:3], 4) @ cosines
    peaks = decibels.amax((2, 3), keepdim=True)
    noise = peaks - torch.empty(shape).uniform_(30, 80) - 25 * torch.rand(shape) * bands
    noise = noise + 3 * torch.randn(pairs.shape[2:])
    decibels = torch.maximum(decibels, noise) + (3 - (decibels - noise).abs() / 3).clamp(min=0)
    if torch.rand(()) < 0.5:
        low, high = 0.05 + 0.1 * torch.rand(()), 0.88 + 0.1 * torch.rand(())
        decibels -= 30 * ((1 - bands / low).clamp(min=0) + ((bands - high) / 0.1).clamp(min=0))
    return torch.maximum(decibels, peaks - 80) * _UNITS_PER_DB


def train_encoder(speakers: Speakers) -> SpeakerEncoder:
    torch.manual_seed(0)
    rng, encoder = np.random.default_rng(0), SpeakerEncoder()
    momenta = {p: torch.zeros_like(p) for p in encoder.parameters() if p.ndim == 2}
    optimizer = torch.optim.Adam([p for p in encoder.parameters() if p.ndim == 1])
    for step in range(STEP_COUNT):
        schedule = min((step + 1) / 30, 1, 1.5 * (1 - step / STEP_COUNT))
        optimizer.param_groups[0]["lr"] = 4e-3 * schedule
        embeddings = encoder(sample_pairs(speakers, rng).flatten(0, 1))
        targets, identity = torch.arange(len(embeddings)) ^ 1, torch.eye(len(embeddings))
        similarities = embeddings @ embeddings.T - _MARGIN * identity[targets] - 100 * identity
        loss = functional.cross_entropy(_LOGIT_SCALE * similarities, targets)
        encoder.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        _apply_muon_step(momenta, 0.02 * schedule)
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    with torch.no_grad():
        encoder.eval()
        batches = [encoder(sample_pairs(speakers, rng).flatten(0, 1)) for _ in range(60)]
        encoder.whitening = fit_whitening(batches)
    return encoder


@torch.no_grad()
def _apply_muon_step(momenta: dict[nn.Parameter, Tensor], learning_rate: float) -> None:
    """Orthogonalize in float32: ``torch.optim.Muon`` uses bfloat16, which is slow on most CPUs."""
    for weight, momentum in momenta.items():
        assert weight.grad is not None
        update = weight.grad.lerp(momentum.lerp_(weight.grad, 0.1), 0.9)
        update /= update.norm() + 1e-12
        for _ in range(5):  # Newton-Schulz iterations.
            gram = update @ update.T
            update = 3.4445 * update + (2.0315 * gram @ gram - 4.775 * gram) @ update
        weight.mul_(1 - 0.03 * learning_rate).sub_(update, alpha=learning_rate)


def fit_whitening(batches: Sequence[Tensor]) -> nn.Linear:
    """Return the projection that centres, and whitens the covariance within a pair."""
    embeddings = torch.cat(list(batches)).double().numpy()
    within = np.cov((embeddings[::2] - embeddings[1::2]).T) / 2
    _, vectors = scipy.linalg.eigh(np.cov(embeddings.T), within)
    projection = nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE)
    projection.weight.copy_(torch.from_numpy(vectors.T))
    projection.bias.copy_(torch.from_numpy(-embeddings.mean(axis=0) @ vectors))
    return projection


def write_graph(encoder: SpeakerEncoder) -> None:
    inputs = {"mel": torch.zeros(1, CROP_FRAMES, TELEPHONE_BAND_COUNT)}
    GRAPH_PATH.write_bytes(export_graph(encoder, inputs, {"mel": {1: "frames"}, "embedding": {}}))


if __name__ == "__main__":
    write_graph(train_encoder(load_speakers(DataRoot(Path(sys.argv[1])))))
