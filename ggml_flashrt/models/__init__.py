"""Reading, synthesizing and quantizing GGUF models."""
