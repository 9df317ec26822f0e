"""What every part of a worker stands on: who it is, its progress, its reports, the strategy and collectives."""
