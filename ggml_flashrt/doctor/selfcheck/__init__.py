"""The self-check: the identity check and the host reference on tiny models, to turn off windows that fail here."""
