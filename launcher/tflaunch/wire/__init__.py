"""What tflaunch's processes say to each other, and the channel that carries it."""
