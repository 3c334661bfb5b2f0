"""The release gates: manifest, pins and end-to-end golden."""
