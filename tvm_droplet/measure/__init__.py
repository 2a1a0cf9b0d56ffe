"""Building and timing candidates in warm, expendable worker processes."""
