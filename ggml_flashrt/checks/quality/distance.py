"""How far an array lies from another. The first axis counts samples, and the last one dimensions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

CHUNK_VALUES = 1 << 22  # logits are mapped from disk, and widened to doubles this many at a time
Loss = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from a reference's samples and another's, a number for each


@dataclass(frozen=True)
class Distance:
    loss: float  # the mean over samples
    largest_difference: float
    mean_cosine: float  # each dimension has a cosine, taken over all samples
    least_cosine: float


def kl_divergence(reference: np.ndarray, logits: np.ndarray) -> np.ndarray:
    log_p = _log_softmax(reference)
    return (np.exp(log_p) * (log_p - _log_softmax(logits))).sum(axis=-1)


def squared_error(reference: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.square(values - reference).reshape(len(values), -1).mean(axis=-1)


def is_finite(values: np.ndarray) -> bool:
    """Whether all values are finite as f32, so that no sum of their squares overflows a double."""
    return all((np.abs(chunk) <= np.finfo(np.float32).max).all() for chunk in _chunks(values))


def cosines_of_sums(products: np.ndarray, their_squares: np.ndarray, our_squares: np.ndarray) -> np.ndarray:
    """A vector that is zero on both sides agrees; one that is zero on one side does not."""
    norms = np.sqrt(their_squares * our_squares)
    return np.divide(products, norms, out=(their_squares == our_squares).astype(float), where=norms > 0)


def measure(reference: np.ndarray, values: np.ndarray, loss: Loss) -> tuple[Distance, np.ndarray]:
    """The distance, and the loss of each sample."""
    losses, largest = [], 0.0
    sums = np.zeros((3, reference.shape[-1]))
    for theirs, ours in zip(_chunks(reference), _chunks(values), strict=True):
        losses.append(loss(theirs, ours))
        largest = max(largest, float(np.abs(ours - theirs).max()))
        sums += [terms.reshape(-1, sums.shape[1]).sum(axis=0) for terms in (theirs * ours, theirs**2, ours**2)]
    cosines = cosines_of_sums(*sums)
    each = np.concatenate(losses)
    return Distance(float(each.mean()), largest, float(cosines.mean()), float(cosines.min())), each


def log_perplexity(logits: np.ndarray, next_tokens: np.ndarray) -> float:
    rows = (row for chunk in _chunks(logits) for row in _log_softmax(chunk))
    return -float(np.mean([row[token] for row, token in zip(rows, next_tokens, strict=True)]))


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def _chunks(values: np.ndarray) -> Iterator[np.ndarray]:
    samples = max(1, CHUNK_VALUES // values[0].size)
    return (np.asarray(values[start : start + samples], np.float64) for start in range(0, len(values), samples))
