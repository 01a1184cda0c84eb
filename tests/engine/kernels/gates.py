from kvrelay.engine.kernels.product import GATE_RUN


def interleaved(gate_then_up):
    """Orders a gated product's weight, scales or bias."""
    return gate_then_up.reshape(2, -1, GATE_RUN.value, *gate_then_up.shape[1:]).transpose(0, 1).flatten(0, 2)
