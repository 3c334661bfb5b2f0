"""One inference of a policy, for `call_in_process`."""

import numpy as np

from ggml_flashrt.policy import Policy
from ggml_flashrt.policy.observations import synthetic_observation


def infer(model, chunk, build, robot="libero"):
    with Policy(model, robot, chunk=chunk, threads=1, build=build) as policy:
        noise = np.random.default_rng(0).normal(size=(chunk, policy.file.sizes.action_width))
        return policy.infer(synthetic_observation(policy.file, policy.robot, 0), noise)["actions"]
