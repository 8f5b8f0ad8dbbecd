"""Array type aliases, and padded batching of variable-length sequences."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from emocnn.utils.device import is_out_of_memory

type Floats = NDArray[np.float32]
type Ints = NDArray[np.int64]
type Mask = NDArray[np.bool_]
type Batch = dict[str, np.ndarray]
type Forward[Output] = Callable[[Batch], Iterable[Output]]

_MAX_PADDING_RATIO = 1.25
_FRAMES_PER_VECTOR = 8  # What a 1-D example counts towards ``max_frames``.


def collate_batch(examples: Sequence[np.ndarray], *, keep_half: bool = False) -> Batch:
    """Stack vectors as ``values``, or zero-pad (time, width) arrays as ``frames``, ``lengths``.

    Args:
        keep_half: Leave float16 frames for torch to convert, which is much faster than numpy.
    """
    if examples[0].ndim == 1:
        return {"values": np.array(examples, dtype=np.float32)}
    lengths = np.array([len(frames) for frames in examples], dtype=np.int64)
    dtype = np.float16 if keep_half and examples[0].dtype == np.float16 else np.float32
    batch = np.zeros((len(examples), lengths.max(), examples[0].shape[1]), dtype)
    for padded, frames in zip(batch, examples, strict=True):
        padded[: len(frames)] = frames
    return {"frames": batch, "lengths": lengths}


def run_batched[Output](
    forward: Forward[Output],
    examples: Sequence[np.ndarray],
    max_frames: int,
    *,
    keep_half: bool = False,
) -> list[Output]:
    """Return each example's output in order, from batches of at most ``max_frames`` frames."""
    lengths = [len(example) if example.ndim > 1 else _FRAMES_PER_VECTOR for example in examples]
    outputs: dict[int, Output] = {}
    for bucket in _bucket_by_length(lengths, max_frames):
        batch_outputs = _run_with_retry(forward, [examples[index] for index in bucket], keep_half)
        outputs.update(zip(bucket, batch_outputs, strict=True))
    return [outputs[index] for index in range(len(examples))]


def _bucket_by_length(lengths: Sequence[int], max_frames: int) -> Iterator[list[int]]:
    bucket: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        is_full = lengths[index] * (len(bucket) + 1) > max_frames
        if bucket and (is_full or lengths[index] > _MAX_PADDING_RATIO * lengths[bucket[0]]):
            yield bucket
            bucket = []
        bucket.append(index)
    if bucket:
        yield bucket


def _run_with_retry[Output](
    forward: Forward[Output], examples: Sequence[np.ndarray], keep_half: bool
) -> list[Output]:
    """Run one batch, and split it in half whenever the GPU is out of memory."""
    try:
        return list(forward(collate_batch(examples, keep_half=keep_half)))
    except RuntimeError as error:
        if len(examples) == 1 or not is_out_of_memory(error):
            raise
    halves = examples[: len(examples) // 2], examples[len(examples) // 2 :]
    return [output for half in halves for output in _run_with_retry(forward, half, keep_half)]
