"""Programs that run in a process of their own, so that their time and memory are theirs."""
