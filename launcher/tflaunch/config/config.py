from tflaunch.config.run import *  # noqa: F403  # TEMPORARY: use tflaunch.config.run
