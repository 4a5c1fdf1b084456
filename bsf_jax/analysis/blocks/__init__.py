"""What one block holds: its axes, the tokens that it fires on, and those that it promotes."""
