"""Reading a lerobot or an openpi checkpoint."""
