"""Says before training whether a job fits a machine, and how fast it will run there."""
