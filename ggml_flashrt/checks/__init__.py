"""The checks that FlashRT gives the right results."""
