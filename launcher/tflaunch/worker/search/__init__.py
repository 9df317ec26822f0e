"""The tuners. Under `tflaunch tune` the chief hands out their trials, and each searcher trains its own alone."""
