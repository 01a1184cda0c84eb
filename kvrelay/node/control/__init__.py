"""A node's side of the control plane: reconciliation with the desired state, and admin commands on each rank."""
