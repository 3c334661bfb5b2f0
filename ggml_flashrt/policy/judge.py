"""How close two models' actions are."""

import numpy as np

LEAST_COSINE = 0.999


def cosines(actions: np.ndarray, reference: np.ndarray) -> list[float]:
    """For each dimension, over all observations and the whole chunk. A NaN, or a dimension of zeros, gives 0.

    The actions must be normalised: an offset that both share would raise the cosine.
    """
    ours, theirs = (values.reshape(-1, values.shape[-1]).astype(np.float64) for values in (actions, reference))
    with np.errstate(all="ignore"):
        found = (ours * theirs).sum(axis=0) / (np.linalg.norm(ours, axis=0) * np.linalg.norm(theirs, axis=0))
    return np.nan_to_num(found).tolist()
