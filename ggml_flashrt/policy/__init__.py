"""The Pi0.5 robot policy: from camera images, a prompt and the robot's state to a chunk of actions."""

from ggml_flashrt.policy.inputs import BadObservation
from ggml_flashrt.policy.runtime import Policy

__all__ = ["BadObservation", "Policy"]
