"""Row programs."""

import numpy as np

from kit.interpreter.steps import hadamard, memory, operand_values, sigmoid, silu, unit


def run_rows(plan):
    x = held = None
    for step in plan["steps"][: plan["count"]]:
        operand = operand_values(step["operand"], plan["values"]) if step["operand"]["data"] else held
        factor, offset = step["affine"]["factor"], step["affine"]["offset"]
        match step["op"]:
            case "load":
                x, held = operand, x
            case "add":
                x = x + operand
            case "mul" | "mul_add":
                x = x * operand
            case "scale":
                x = x * factor + offset
            case "norm":
                x = unit(x.reshape(-1, plan["width"]), offset).ravel()
            case "rotate":
                x = hadamard(x, step["size"]) * factor * step["size"] ** 0.5
            case name:
                x = {"silu": silu, "sigmoid": sigmoid, "tanh": np.tanh}[name](x)
    memory(plan["out"], len(x))[...] = x
