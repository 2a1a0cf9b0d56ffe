"""What a run shows: progress, the summary, plots and the HTML page."""
