"""Whisper's log-mel spectrogram."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from kvrelay.router.media.jobs import Unfit
from kvrelay.router.media.recipes import SoundRecipe

_HIGHEST_HERTZ = 8000
_MELS_AT_1000_HERTZ, _LOG_PER_MEL = 15, np.log(6.4) / 27  # Slaney's scale is linear below that, and logarithmic above


def spectrum_of(samples: NDArray[np.float32], recipe: SoundRecipe) -> tuple[bytes, int]:
    """A sound's `Piece.data`, and its number of rows. It is taken of the sound padded to full length, and then cut."""
    size, hop = recipe.n_fft, recipe.hop_length
    positions = -(-len(samples) // (2 * hop))
    if positions < recipe.encoder.merged:
        raise Unfit(f"is too short: the model needs over {2000 * hop / recipe.sampling_rate:g} ms")
    if not np.isfinite(samples).all():
        raise Unfit("has samples that are not finite")
    padded = np.pad(np.pad(samples, (0, recipe.most_samples - len(samples))), size // 2, "reflect")
    frames = sliding_window_view(padded, size)[: recipe.most_samples : hop] * np.hanning(size + 1)[:-1]
    logs = np.log10(np.maximum(np.abs(np.fft.rfft(frames)) ** 2 @ _filters(recipe), 1e-10))
    scaled = np.maximum(logs, logs.max() - 8) / 4 + 1
    kept = np.pad(scaled, ((0, 1), (0, 0)))[: 2 * positions + 1]
    return kept.astype("<f4").tobytes(), positions // recipe.encoder.merged


def _filters(recipe: SoundRecipe) -> NDArray[np.float64]:
    """[frequencies, mels]: triangles of equal area."""
    highest = _MELS_AT_1000_HERTZ + np.log(_HIGHEST_HERTZ / 1000) / _LOG_PER_MEL
    mels = np.linspace(0, highest, recipe.encoder.num_mel_bins + 2)
    above = mels - _MELS_AT_1000_HERTZ
    corners = 1000 * np.where(above < 0, mels / _MELS_AT_1000_HERTZ, np.exp(_LOG_PER_MEL * above))
    hertz = np.linspace(0, recipe.sampling_rate // 2, recipe.n_fft // 2 + 1)
    triangles = [np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in sliding_window_view(corners, 3)]
    return np.stack(triangles, axis=1)
