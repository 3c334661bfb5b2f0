"""From a camera's image to the model's pixels, as the library that trained the checkpoint does it."""

import numpy as np

from ggml_flashrt.policy.extra import extra


def prepare_image(image: np.ndarray, side: int, origin: str, out: np.ndarray | None = None) -> np.ndarray:
    """`image` is [height, width, 3], in uint8 or in [0, 1]. The result is [3, side, side], in [-1, 1]."""
    height, width, _ = image.shape
    ratio = max(width / side, height / side)
    size = max(1, int(width / ratio)), max(1, int(height / ratio))
    planes = (_resize_bytes if origin == "openpi" else _sample_floats)(image, size)
    left, top = ((side - length) // 2 for length in size)
    # In place, since fresh pages for each step's result cost more than its arithmetic.
    canvas = np.empty((3, side, side), np.float32) if out is None else out
    if size != (side, side):
        canvas.fill(0)
    canvas[:, top : top + size[1], left : left + size[0]] = planes
    canvas /= 127.5 if origin == "openpi" or image.dtype == np.uint8 else 0.5
    canvas -= 1
    return canvas


def _resize_bytes(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    pillow = extra("PIL.Image")
    whole = image if image.dtype == np.uint8 else (255 * image).astype(np.uint8)
    return np.asarray(pillow.fromarray(whole).resize(size, pillow.BILINEAR)).transpose(2, 0, 1)


def _sample_floats(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Unlike Pillow's `resize`, its `transform` does not antialias, and neither does lerobot."""
    pillow = extra("PIL.Image")
    planes = image.transpose(2, 0, 1)
    whole = (0, 0, image.shape[1], image.shape[0])
    if size != whole[2:]:
        floats = map(pillow.fromarray, planes.astype(np.float32, order="C"))
        return np.stack([it.transform(size, pillow.EXTENT, whole, pillow.BILINEAR) for it in floats])
    return planes
