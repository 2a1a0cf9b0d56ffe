"""Worker processes that may crash, hang or grow without harm to the tuner."""
