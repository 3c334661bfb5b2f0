"""The llama.cpp host: fetching, patching, building, packing and loading it."""
