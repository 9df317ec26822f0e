"""How a worker comes to run the script: the fork server, preloading, and the start itself."""
