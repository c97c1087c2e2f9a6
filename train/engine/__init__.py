"""The training loop: its steps, its losses, and what it saves and logs on the way."""
