"""Questions about a Relax graph, and the rules that rewrite it."""
