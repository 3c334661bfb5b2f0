"""What `serve` decides before it becomes llama-server."""
