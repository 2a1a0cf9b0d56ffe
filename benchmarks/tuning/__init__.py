"""What tuning itself costs: a trial, resuming, the scheduler and a fleet."""
