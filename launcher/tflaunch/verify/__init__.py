"""`tflaunch verify`: the user's own script in one process against N workers."""
