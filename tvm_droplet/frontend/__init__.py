"""From a model as the user has it to a Relax graph with a reference."""
