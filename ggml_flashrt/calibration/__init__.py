"""Static FP8 scales for the products of a model."""
