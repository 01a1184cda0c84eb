"""The cluster simulator and the capacity planner: the real routing and scheduling code, on virtual time."""
