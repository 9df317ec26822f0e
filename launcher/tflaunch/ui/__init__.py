"""What the user sees: the live view, plain lines and tables."""
