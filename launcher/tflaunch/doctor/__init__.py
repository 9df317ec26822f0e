"""`tflaunch doctor`: whether a run would work on the hosts of the spec, and how to mend what is wrong."""
