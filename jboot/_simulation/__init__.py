"""Monte Carlo runs, their checkpoints and their performance measures."""
