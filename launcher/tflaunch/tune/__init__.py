"""`tflaunch tune`: a chief and its searchers, each an ordinary run of one worker."""
