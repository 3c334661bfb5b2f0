"""What clients of llama-server see, measured in three server processes in turn."""
