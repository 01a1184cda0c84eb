"""What a rank does at an operator's command. `doers.py` says which module does which."""
