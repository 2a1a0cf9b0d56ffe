"""What is known about scheduling a loop nest: the default schedule and the added design spaces."""
