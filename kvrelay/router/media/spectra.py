"""Whisper's log-mel spectrogram."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from kvrelay.router.media.jobs import Unfit
from kvrelay.router.media.recipes import SoundRecipe


def spectrum_of(samples: NDArray[np.float32], recipe: SoundRecipe) -> tuple[bytes, int]:
    """Whisper's log-mel features as [frames, mel bins] in float32, and the rows that the encoder makes of them.

    The features are those of the clip padded to full length, and only the frames that the encoder reads are kept.

    `WhisperFeatureExtractor` rounds its FFT to single precision, which changes the last bits of over a quarter of the
    values. Those bytes are hashed into the keys of stored KV pages, so only the mel filters come from `transformers`.
    """
    from transformers.audio_utils import mel_filter_bank  # takes a second, which precomputed features need not pay

    rate, size, hop = recipe.sampling_rate, recipe.n_fft, recipe.hop_length
    positions = -(-len(samples) // (2 * hop))
    if positions < recipe.encoder.merged:
        raise Unfit(f"is too short: the model needs over {2000 * hop / rate:g} ms")
    if not np.isfinite(samples).all():
        raise Unfit("has samples that are not finite")
    filters = mel_filter_bank(
        num_frequency_bins=size // 2 + 1,
        num_mel_filters=recipe.encoder.num_mel_bins,
        min_frequency=0,
        max_frequency=8000,
        sampling_rate=rate,
        norm="slaney",
        mel_scale="slaney",
    )
    padded = np.pad(np.pad(samples, (0, recipe.most_samples - len(samples))), size // 2, "reflect")
    frames = sliding_window_view(padded, size)[: recipe.most_samples : hop] * np.hanning(size + 1)[:-1]
    logs = np.log10(np.maximum(np.abs(np.fft.rfft(frames)) ** 2 @ filters, 1e-10))
    scaled = np.maximum(logs, logs.max() - 8) / 4 + 1
    kept = np.pad(scaled, ((0, 1), (0, 0)))[: 2 * positions + 1]
    return kept.astype("<f4").tobytes(), positions // recipe.encoder.merged
