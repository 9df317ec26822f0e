"""The spec and the flags, merged into one validated model."""
