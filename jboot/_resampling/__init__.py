"""The bootstrap engine and its intervals."""
