"""What programs call: the configuration, the engine and batch jobs."""
