"""The fixed table of configurations, and the launches that a call becomes."""

from quantlinear.kernels.call import Call, Gpu


def variant(gpu: Gpu, call: Call) -> None:
    return None
