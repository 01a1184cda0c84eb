"""Multi-head latent attention (MLA) kernels. `layers/mla.py` explains the absorbed and the expanded form."""
