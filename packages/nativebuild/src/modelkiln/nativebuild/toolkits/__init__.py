"""Finding each back end's compiler, and asking it what it can build."""
