"""Checking that the workers agree, and that a step gives the same result cut as whole."""
