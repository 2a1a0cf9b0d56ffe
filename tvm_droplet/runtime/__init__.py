"""Loading and calling a library. It needs neither the compiler nor the tuner."""
