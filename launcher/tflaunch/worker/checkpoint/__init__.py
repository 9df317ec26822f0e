"""Saving a loop's state and files, and finding them again."""
