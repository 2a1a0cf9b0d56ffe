"""What tuning one kernel teaches about others on the same machine."""
