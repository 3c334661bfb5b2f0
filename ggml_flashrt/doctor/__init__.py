"""What this machine can build and run, and which windows take a model."""
