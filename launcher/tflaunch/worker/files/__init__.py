"""What a script does to files happens once, as under plain `python`."""
