"""Every tuning constant and size switch, with its reason."""
