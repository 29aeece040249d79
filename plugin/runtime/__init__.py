"""Programs: calling, updating, explaining and loading them."""
