from kvrelay.engine.kernels.product import GATE_RUN


def interleaved(gate_then_up):
    """Interleaves the gate and up halves of a weight, its scales or its bias, as the kernels expect."""
    return gate_then_up.reshape(2, -1, GATE_RUN.value, *gate_then_up.shape[1:]).transpose(0, 1).flatten(0, 2)
