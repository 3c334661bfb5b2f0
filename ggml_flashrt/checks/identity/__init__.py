"""Logit identity: the same tokens through stock and FlashRT give the same bits at every position."""
