"""What the tests of the windows share: cases, a worker that runs them on one build, and judges."""
