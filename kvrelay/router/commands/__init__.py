"""Carries an operator's commands out across the cluster. `control.py` gives each its turn."""
