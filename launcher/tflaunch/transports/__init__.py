"""Ways to start an agent. Each only gives a command line; `link` does the rest for all of them."""
