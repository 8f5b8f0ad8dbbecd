import numpy as np
import pytest
import soxr

from emocnn.audio.resampling import LiveResampler
from tests.helpers import SAMPLE_RATE

each_sample_rate = pytest.mark.parametrize("sample_rate", [4000, 8000, 11_025, 12_345, 48_000])


def generate_noise(sample_count):
    return np.random.default_rng(0).normal(0, 0.1, (sample_count, 2)).astype(np.float32)


@each_sample_rate
@pytest.mark.parametrize("is_bit_exact", [True, False])
def test_output_matches_soxr_for_any_block_size(sample_rate, is_bit_exact):
    samples = generate_noise(sample_rate + 1234)

    def resample_blocks(block_count):
        resampler = LiveResampler(sample_rate, 2, is_bit_exact=is_bit_exact)
        blocks = np.array_split(samples, block_count)
        outputs = [output for block in blocks for output in resampler.feed(block)]
        return np.concatenate([*outputs, resampler.finish()])

    np.testing.assert_array_equal(actual := resample_blocks(57), resample_blocks(1))
    expected = soxr.resample(samples, sample_rate, SAMPLE_RATE)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0 if is_bit_exact else 1e-6)


@each_sample_rate
def test_peek_returns_the_buffered_output(sample_rate):
    samples = generate_noise(2 * sample_rate)
    resampler = LiveResampler(sample_rate, 2, is_bit_exact=True)
    count = sum(map(len, resampler.feed(samples)))
    expected = soxr.resample(samples, sample_rate, SAMPLE_RATE)[count:]
    assert len(expected) > 0
    np.testing.assert_allclose(resampler.peek_samples(), expected, atol=1e-6)
    assert len(resampler.finish()) == len(expected) and not len(resampler.peek_samples())
