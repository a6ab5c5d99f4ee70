"""How far another engine's log-probs are from exact ones."""
